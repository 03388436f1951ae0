"""Rank and size as int32 tensors, read when the op runs rather than when it is built."""

from typing import Any, Optional

from hvd_tf._tensorflow import compat, raw


@compat.entry_point
def rank_op(name: Optional[str] = None) -> Any:
    return raw.query("rank", name)


@compat.entry_point
def size_op(process_set_id: int = 0, name: Optional[str] = None) -> Any:
    if process_set_id != 0:
        raise ValueError(f"process_set_id must be 0, the global set, not {process_set_id!r}.")
    return raw.query("size", name)


@compat.entry_point
def local_rank_op(name: Optional[str] = None) -> Any:
    return raw.query("local_rank", name)


@compat.entry_point
def local_size_op(name: Optional[str] = None) -> Any:
    return raw.query("local_size", name)
