"""Sending each rank its own rows."""

from typing import Any, Optional

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.ops import keys, raw


@compat.entry_point
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """Sends consecutive blocks of rows to the members, and returns those received, in rank order.

    ``splits`` gives the rows of each block. With it, the result is ``(rows, received_splits)``.
    """
    base = keys.base("alltoall", name, [tensor], ignore_name_scope)
    result = raw.alltoall(tensor, base, id_of(process_set), splits)
    return result[0] if splits is None else result
