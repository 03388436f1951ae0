"""The ranks of a job or of a process set, while they set the engine up."""

import abc
from typing import Any, List, Optional, Sequence


class Communicator(abc.ABC):
    """Every method but ``free`` is a collective."""

    rank: int
    size: int
    handle: int  # what the engine calls it
    # In an elastic job, this rank's local rank, which stays when its neighbours come and go.
    slot: Optional[int] = None
    is_elastic = False

    @abc.abstractmethod
    def gather(self, value: Any) -> List[Any]:
        """Every rank's value. It travels as JSON."""

    def barrier(self) -> None:
        self.gather(None)

    @abc.abstractmethod
    def duplicate(self) -> "Communicator":
        """The same ranks, with messages of their own."""

    @abc.abstractmethod
    def on_this_host(self) -> "Communicator":
        """The ranks that can share memory with this one."""

    @abc.abstractmethod
    def among(self, ranks: Sequence[int], set_id: int) -> "Communicator":
        """Only these ranks call it."""

    @abc.abstractmethod
    def common_zero(self) -> int:
        """When rank 0 called this, on this rank's ``time.monotonic_ns``."""

    @abc.abstractmethod
    def free(self) -> None:
        """The engine must be done with it."""
