"""The driver's record of one worker, and what a launcher must provide for it."""

import abc
import dataclasses
import enum
import json
import signal
from typing import Any, Callable, Optional

from hvd_tf._core.bootstrap.driver_link import HEARTBEAT, Message


class Phase(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()  # in init, waiting for a place
    RUNNING = enum.auto()
    LEAVING = enum.auto()  # at its exit, waiting for its peers
    RELEASED = enum.auto()
    STOPPED = enum.auto()  # it has handed its state over for a restart, and is being killed
    DROPPED = enum.auto()  # killed by the driver, which awaits its exit


class Process(abc.ABC):
    """A worker as its launcher runs it. No method may block."""

    @abc.abstractmethod
    def send(self, message: Message) -> None:
        """Does nothing once the worker has ended."""

    @abc.abstractmethod
    def kill(self) -> None:
        """An "exit" must follow, even if the host does not answer."""


@dataclasses.dataclass(eq=False)
class Worker:
    number: int  # in the order of starting
    host: str
    slot: int
    is_founder: bool  # whether it was started to form the first membership
    heard_at: float
    emit: Callable[["Worker", Message], None]  # hands a message to the driver, from any thread
    process: Any = None
    phase: Phase = Phase.STARTING
    rank: Optional[int] = None  # None unless it is in the current membership
    has_state: bool = False
    has_trained: bool = False
    first_rank: Optional[int] = None  # what its script saw after the first init, once it has said
    _unread: bytes = b""

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" (rank {self.rank})"
        return f"worker {self.number}{rank} on {self.host}"

    def feed(self, data: bytes) -> None:
        """Takes what the worker has written to the driver."""
        *lines, self._unread = (self._unread + data.replace(HEARTBEAT, b"")).split(b"\n")
        for message in [*map(json.loads, lines), {"kind": "heartbeat"}]:
            self.emit(self, message)

    def report_exit(self, status: Optional[int]) -> None:
        """A signal's number is negative. None means that the worker's host was lost."""
        self.emit(self, {"kind": "exit", "status": status})


def describe_exit(status: Optional[int]) -> str:
    if status is None:
        return "was lost"
    if status < 0 and -status in list(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
