"""What the back end returns for a collective, and the order among a group's collectives."""

import contextlib
import itertools
import threading
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch
import torch.distributed as dist

from hvd_tf._torch import compat
from hvd_tf._torch.distributed import futures
from hvd_tf._torch.ops.operation import Operation


class CallOrder:
    """Numbers a group's calls, and knows those that are not over."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.undelivered: Dict[Work, None] = {}  # an ordered set
        self.running_callbacks: Dict[threading.Event, None] = {}

    def next_number(self) -> int:
        # A DDP hook may start further collectives from its callbacks. If the next bucket's hook
        # raced with those, the ranks would number the calls differently.
        if self.running_callbacks and compat.is_in_backward():
            for finished in list(self.running_callbacks):
                finished.wait()
        return next(self._numbers)


class Work(dist.Work):
    """``deliver`` takes the operation's result, and writes it to the outputs."""

    def __init__(
        self,
        order: CallOrder,
        options: Any,
        operation: Operation,
        outputs: Sequence[Any],
        deliver: Optional[Callable[[Any], Any]] = None,
    ) -> None:
        super().__init__()
        self._order, self._operation, self._deliver = order, operation, deliver
        self._outputs = list(outputs)
        self._lock = threading.Lock()
        self._error: Optional[Exception] = None
        order.undelivered[self] = None
        if compat.is_async(options):  # nobody need ever wait for it
            futures.in_background(self._finish)

    def _finish(self) -> None:
        """Waits, and fills the outputs once. An error is kept for whoever asks for the result."""
        self._operation.wait()
        with self._lock:
            if self not in self._order.undelivered:
                return
            try:
                with self._operation.context(), torch.no_grad():
                    value = self._operation.result()
                    if self._deliver:
                        self._deliver(value)
            except Exception as error:
                self._error = error
            del self._order.undelivered[self]

    def result(self) -> List[Any]:
        self._finish()
        if self._error:
            raise self._error
        return self._outputs

    def wait(self, timeout: Any = None) -> bool:
        """After a timeout the collective is still pending, and can be waited for again."""
        seconds = timeout.total_seconds() if timeout else None  # zero means no limit
        if not self._operation.wait(seconds):
            raise dist.DistBackendError(
                f"{self._operation.name} did not finish within the timeout of {seconds:g} s."
            )
        # Scripts wait for the last of several calls, or for a barrier, and then read them all.
        undelivered = list(self._order.undelivered)
        with contextlib.suppress(ValueError):
            for earlier in undelivered[: undelivered.index(self)]:
                earlier._finish()
        self.result()
        return True

    def is_completed(self) -> bool:
        return self._operation.is_done() and self.wait()

    def get_future(self) -> Any:
        finished, running = threading.Event(), self._order.running_callbacks
        running[finished] = None

        def after_callbacks() -> None:
            del running[finished]
            finished.set()

        return futures.of(self.result, self._outputs, after_callbacks)
