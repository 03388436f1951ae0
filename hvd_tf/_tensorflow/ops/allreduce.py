"""Combining every rank's tensor, element by element."""

from typing import Any, Optional, Sequence

from hvd_tf._core import job, reductions
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.ops.reducer import Reducer
from hvd_tf._tensorflow.training import reduced_gradients


@compat.entry_point
def allreduce(
    tensor: Any,
    average: Optional[bool] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """``postscale_factor * op(prescale_factor * tensor)`` over all ranks; the mean by default.

    The rows of ``tf.IndexedSlices`` are gathered from all ranks instead.
    """
    op = reductions.choose(op, average)
    reducer = Reducer(
        op, prescale_factor, postscale_factor, compression, device_dense, device_sparse
    )
    return _reduce(reducer, [tensor], name, process_set, ignore_name_scope)[0]


@compat.entry_point
def grouped_allreduce(
    tensors: Sequence[Any],
    average: Optional[bool] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    name: Optional[str] = None,
) -> Any:
    """``allreduce`` of a list, as one op. Dtypes may be mixed, and so may dense and sparse."""
    op = reductions.choose(op, average)
    reducer = Reducer(
        op, prescale_factor, postscale_factor, compression, device_dense, device_sparse
    )
    return tensors and _reduce(reducer, tensors, name, process_set, ignore_name_scope)


def _reduce(
    reducer: Reducer, tensors: Sequence[Any], name: Optional[str], process_set: Any, unscoped: bool
) -> Any:
    job.current()  # Horovod refuses to build one before init
    base = keys.base("allreduce", name, tensors, unscoped)
    results = reducer.reduce(tensors, base, id_of(process_set))
    reduced_gradients.stamp(results)
    return results
