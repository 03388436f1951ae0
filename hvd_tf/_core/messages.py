"""What the frameworks' ``send`` and ``recv`` have in common."""

from typing import Optional

from hvd_tf._core.binding import library


def name_of(name: Optional[str]) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}.")
    return name or "<unnamed message>"


def gradient_name(name: str) -> str:
    """A gradient also replies to its message's number, which tells apart those of one name."""
    return f"{name}/gradient"


def check_source(source_rank: int) -> None:
    """The engine would take -1 for any rank, where a script more likely means ``rank - 1``."""
    if source_rank == library.ANY_SOURCE:
        raise ValueError(f"source_rank is {source_rank}, but ranks count from 0.")
