"""Concatenating every rank's tensor."""

from typing import Any, Optional, Sequence

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.ops import keys, raw


@compat.entry_point
def allgather(
    tensor: Any,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """All ranks' rows, in rank order. Only dimension 0 may differ between ranks."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@compat.entry_point
def grouped_allgather(
    tensors: Sequence[Any],
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """``allgather`` of a list, as one op. Dtypes may be mixed."""
    if not tensors:
        return tensors
    base = keys.base("allgather", name, tensors, ignore_name_scope)
    return raw.allgather(tensors, base, id_of(process_set))
