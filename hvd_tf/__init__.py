"""Data-parallel training for TensorFlow graph code: ``import hvd_tf as hvd``.

Names load on first use, so that the basics work where TensorFlow is not installed.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

_NAMES = {
    "_core.job": "init shutdown is_initialized rank size local_rank local_size cross_rank "
    "cross_size is_homogeneous",
    "_core.features": "mpi_built mpi_enabled mpi_threads_supported gloo_built gloo_enabled "
    "nccl_built cuda_built rocm_built ddl_built ccl_built",
    "_core.process_sets": "global_process_set",
    "_core.reductions": "Average Sum Min Max Product",
    "_tensorflow.allreduce": "allreduce grouped_allreduce",
    "_tensorflow.allgather": "allgather grouped_allgather",
    "_tensorflow.broadcast": "broadcast grouped_broadcast",
    "_tensorflow.compression": "Compression",
    "_tensorflow.queries": "rank_op size_op local_rank_op local_size_op",
    "_tensorflow.variables": "broadcast_variables broadcast_global_variables",
    "_tensorflow.optimizer": "DistributedOptimizer",
    "_tensorflow.config": "session_config",
    "_tensorflow.monitored": "BroadcastGlobalVariablesHook MonitoredTrainingSession",
    "_tensorflow.supervisor": "Supervisor",
    "_tensorflow.estimator": "run_config",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> _typing.Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'hvd_tf' has no attribute {name!r}")
    module = _importlib.import_module(f"hvd_tf.{_MODULE_OF[name]}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> _typing.List[str]:
    return sorted({*globals(), *__all__})
