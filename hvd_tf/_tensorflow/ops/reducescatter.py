"""Combining every rank's tensor, and giving each rank a share of the rows."""

from typing import Any, Optional, Sequence

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.ops.reducer import Reducer


@compat.entry_point
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = reductions.Average,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This member's block of the sum or mean. Rows left over go to the first members."""
    op = reductions.choose(op)
    reducer = Reducer(op, prescale_factor, postscale_factor, compression, device_dense, "")
    base = keys.base("reducescatter", name, [tensor], ignore_name_scope)
    return reducer.reduce_dense(raw.reducescatter, [tensor], base, id_of(process_set))[0]


@compat.entry_point
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = reductions.Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """``reducescatter`` of a list, as one op. Dtypes may be mixed."""
    op = reductions.choose(op)
    reducer = Reducer(op, prescale_factor, postscale_factor, compression, device_dense, "")
    base = keys.base("reducescatter", None, tensors, False)
    return tensors and reducer.reduce_dense(raw.reducescatter, tensors, base, id_of(process_set))
