"""A session's share of its host: one GPU, and some of the cores."""

import itertools
import os
import warnings
from typing import Any, Optional

from hvd_tf._core import job
from hvd_tf._core.topology import Topology
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import v1


def session_config(config: Optional[Any] = None) -> Any:
    """Returns a ``ConfigProto`` with this rank's GPU and its share of the cores.

    TensorFlow fixes its GPUs and threads at the first session, so pass the result to that one.

    Args:
        config: A ``ConfigProto`` to copy. The fields that it sets are kept.

    Raises:
        ValueError: ``init`` has not been called.

    Example::

        session = tf.compat.v1.Session(config=hvd.session_config())
    """
    topology = job.current()
    result = v1.ConfigProto()
    if config is not None:
        result.CopyFrom(config)
    if not result.gpu_options.visible_device_list and result.device_count.get("GPU") != 0:
        _pin_gpu(result.gpu_options, topology)
    if topology.local_size > 1:
        if not result.intra_op_parallelism_threads and "TF_NUM_INTRAOP_THREADS" not in os.environ:
            result.intra_op_parallelism_threads = topology.core_share
        if not result.inter_op_parallelism_threads and "TF_NUM_INTEROP_THREADS" not in os.environ:
            # At least two: with one thread, a blocking input op would hold up everything else.
            result.inter_op_parallelism_threads = max(2, topology.core_share)
    return result


def _pin_gpu(options: Any, topology: Topology) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        gpus = compat.gpu_count()
    else:
        # CUDA ignores an invalid entry and all after it; -1 is the usual way to say none.
        entries = (entry.strip() for entry in visible.split(","))
        gpus = len(list(itertools.takewhile(lambda entry: entry and entry[0] != "-", entries)))
        if gpus == 0:
            return
    options.visible_device_list = str(topology.choose_gpu(gpus))
    sharers = topology.gpu_sharers()
    if 0 < gpus < len(sharers):
        if not options.per_process_gpu_memory_fraction:
            options.allow_growth = True  # or the first rank would take all the memory
        warnings.warn(
            f"{len(sharers)} ranks on {topology.hostnames[topology.rank]} see only {gpus} "
            f"GPU{'s' * (gpus > 1)} (CUDA_VISIBLE_DEVICES={visible or 'unset'}), so they must "
            "share, which is slow. Start one rank per GPU.",
            RuntimeWarning,
            stacklevel=3,
        )
