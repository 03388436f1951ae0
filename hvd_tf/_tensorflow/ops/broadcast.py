"""Copying one rank's tensor to all."""

from typing import Any, Optional, Sequence

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.ops import keys, raw


@compat.entry_point
def broadcast(
    tensor: Any,
    root_rank: int,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """The root's value. Every rank passes a tensor of the root's shape and dtype."""
    return grouped_broadcast([tensor], root_rank, name, ignore_name_scope, process_set)[0]


@compat.entry_point
def grouped_broadcast(
    tensors: Sequence[Any],
    root_rank: int,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """``broadcast`` of a list, as one op. Dtypes may be mixed."""
    if not tensors:
        return tensors
    base = keys.base("broadcast", name, tensors, ignore_name_scope)
    return raw.broadcast(tensors, base, id_of(process_set), root_rank)
