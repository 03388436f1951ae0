"""What the back end returns for a call, and the order among a group's collectives."""

import functools
import itertools
import threading
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch
import torch.distributed as dist

from hvd_tf._torch import compat
from hvd_tf._torch.distributed import futures
from hvd_tf._torch.ops import join
from hvd_tf._torch.ops.operation import Operation, keep_for

# Takes the operation's result, and writes it to the outputs.
Deliver = Optional[Callable[[Any], Any]]


@functools.lru_cache(maxsize=None)
def _delivery_stream(device: torch.device) -> Any:
    """A call is delivered once it is queued, which must not hold up the script's stream."""
    return torch.cuda.Stream(device, priority=-1)


class CallOrder:
    """Numbers a group's collectives, and knows those that are not over."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # the group's timeout
        self._joins, self._numbers = join.completed, itertools.count(1)
        self.lane = futures.Lane()
        self.undelivered: Dict[Collective, None] = {}  # an ordered set
        self.stream: Any = None  # on which calls are delivered, once one was on a GPU
        self.running_callbacks: Dict[threading.Event, None] = {}

    def seconds_for(self, options: Any) -> float:
        seconds = 0 if options is None else options.timeout.total_seconds()  # negative if unset
        return seconds if seconds > 0 else self.seconds

    def may_end_at_once(self, options: Any) -> bool:
        """Whether the caller blocks, and its wait would have no earlier call to deliver."""
        return not (compat.is_async(options) or self.undelivered) and self.stream is None

    def next_number(self) -> int:
        # A DDP hook may start further collectives from its callbacks. If the next bucket's hook
        # raced with those, the ranks would number the calls differently.
        if self.running_callbacks and compat.is_in_backward():
            for finished in list(self.running_callbacks):
                finished.wait()
        if self._joins != join.completed:  # a rank that had joined has missed calls
            self._joins, self._numbers = join.completed, itertools.count(1)
        return next(self._numbers)


def timed_out(name: Optional[str], seconds: float) -> Exception:
    return dist.DistBackendError(f"{name} did not finish within the timeout of {seconds:g} s.")


class Work(dist.Work):
    """``seconds`` is the group's timeout: a call that the peers start no sooner is withdrawn."""

    def __init__(
        self, operation: Operation, outputs: Sequence[Any], deliver: Deliver, seconds: float
    ) -> None:
        super().__init__()
        self._seconds = seconds
        self._operation, self._outputs, self._deliver = operation, list(outputs), deliver
        self._lock = threading.Lock()
        self._is_delivered = self._is_late = False
        self._error: Optional[Exception] = None
        self._delivered: Any = None  # on a GPU, the event after which the outputs are filled
        self._stream = stream = operation.stream
        # A sparse output gets new memory, which must belong to the stream that will use it.
        if stream is not None and not any(x.is_sparse for x in self._outputs):
            self._stream = _delivery_stream(stream.device)

    def _finish(self) -> None:
        """Waits, and fills the outputs once. An error is kept for whoever asks for the result."""
        if not self._operation.wait_on_host(self._seconds):
            self._is_late = True  # before the withdrawal, which wakes every thread that waits
            self._is_late = self._operation.cancel()
        with self._lock:
            if self._is_delivered:
                return
            try:
                with self._operation.context(self._stream):
                    value = self._operation.result()
                    if self._deliver:
                        with torch.no_grad():
                            self._deliver(value)
                    if self._stream != self._operation.stream:
                        keep_for(self._stream, self._outputs)
                    if self._stream is not None:
                        self._delivered = self._stream.record_event()
            except Exception as error:
                self._error = (
                    timed_out(self._operation.name, self._seconds) if self._is_late else error
                )
            self._is_delivered = True

    def result(self) -> List[Any]:
        self._finish()
        if self._error:
            raise self._error
        if self._delivered is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._delivered)
        return self._outputs

    def _wait_on_host(self, timeout: Any) -> None:
        """Zero stands for the group's timeout, which ``_finish`` applies."""
        if timeout and not self._operation.wait_on_host(timeout.total_seconds()):
            raise timed_out(self._operation.name, timeout.total_seconds())

    def wait(self, timeout: Any = None) -> bool:
        """After this timeout the call is still pending, and can be waited for again."""
        self._wait_on_host(timeout)
        self.result()
        return True

    def is_completed(self) -> bool:
        return self._operation.is_done() and self.wait()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        if self._operation.is_done():
            self._finish()
        return self._error

    def get_future(self) -> Any:
        return futures.of(self.result, self._outputs)


class Receive(Work):
    """``ranks`` are the job's ranks of the group's members."""

    def __init__(
        self, message: Any, tensor: torch.Tensor, deliver: Deliver, ranks: List[int], seconds: float
    ) -> None:
        super().__init__(message, [tensor], deliver, seconds)
        self._message, self._ranks = message, ranks

    def source_rank(self) -> int:
        self.wait()
        return self._ranks.index(self._message.peer)

    _source_rank = source_rank


class Collective(Work):
    def __init__(
        self,
        order: CallOrder,
        options: Any,
        operation: Operation,
        outputs: Sequence[Any],
        deliver: Deliver = None,
    ) -> None:
        super().__init__(operation, outputs, deliver, order.seconds_for(options))
        self._order = order
        order.undelivered[self] = None
        if operation.stream is not None:
            order.stream = _delivery_stream(operation.stream.device)
        if compat.is_async(options):  # nobody need ever wait for it
            order.lane.submit(self._finish)

    def _finish(self) -> None:
        super()._finish()
        self._order.undelivered.pop(self, None)

    def wait(self, timeout: Any = None) -> bool:
        # Scripts wait for the last of several calls, or for a barrier, and then read them all.
        undelivered = list(self._order.undelivered)
        self._wait_on_host(timeout)
        if self in undelivered:
            for earlier in undelivered[: undelivered.index(self)]:
                earlier._finish()
        self.result()
        stream = self._order.stream
        if stream is not None and stream is not self._stream:  # this call's event covers no others
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        return True

    def get_future(self) -> Any:
        finished, running = threading.Event(), self._order.running_callbacks
        running[finished] = None

        def after_callbacks() -> None:
            del running[finished]
            finished.set()

        return futures.of(self.result, self._outputs, self._order.lane, after_callbacks)


class Finished(dist.Work):
    """For a blocking call that has ended already."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        super().__init__()
        self._outputs = outputs

    def result(self) -> List[Any]:
        return list(self._outputs)

    def wait(self, timeout: Any = None) -> bool:
        return True

    is_completed = is_success = wait

    def exception(self) -> None:
        return None

    def get_future(self) -> Any:
        return futures.of(self.result, self._outputs)


compat.eager_methods(Work, Receive, Collective, Finished)
