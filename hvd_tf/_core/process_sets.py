"""The ranks that take part in a collective. So far that is always all of them."""

from typing import Any, List, Optional


class GlobalProcessSet:
    process_set_id = 0

    def __init__(self) -> None:
        self.ranks: List[int] = []
        self.mpi_comm: Any = None
        self._rank: Optional[int] = None

    def size(self) -> int:
        return len(self.ranks)

    def rank(self) -> Optional[int]:
        return self._rank

    def included(self) -> bool:
        return self._rank is not None

    def __str__(self) -> str:
        return f"ProcessSet(process_set_id=0, ranks={self.ranks}, mpi_comm={self.mpi_comm})"


global_process_set = GlobalProcessSet()


def require_global(process_set: Any) -> None:
    if process_set is not global_process_set:
        raise ValueError(f"process_set must be hvd.global_process_set, not {process_set!r}.")
