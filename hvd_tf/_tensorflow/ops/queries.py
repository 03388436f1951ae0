"""Rank and size as int32 tensors, read when the op runs rather than when it is built."""

from typing import Any, Optional

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.ops import raw


@compat.entry_point
def rank_op(name: Optional[str] = None) -> Any:
    return raw.query("rank", name=name)


@compat.entry_point
def size_op(process_set_id: int = 0, name: Optional[str] = None) -> Any:
    """-3 for an unknown id."""
    return raw.query("size", process_set_id, name)


@compat.entry_point
def process_set_included_op(process_set_id: int = 0, name: Optional[str] = None) -> Any:
    """1 or 0, or -3 for an unknown id."""
    return raw.query("included", process_set_id, name)


@compat.entry_point
def local_rank_op(name: Optional[str] = None) -> Any:
    return raw.query("local_rank", name=name)


@compat.entry_point
def local_size_op(name: Optional[str] = None) -> Any:
    return raw.query("local_size", name=name)
