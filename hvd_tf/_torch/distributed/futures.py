"""Completes PyTorch futures in the background."""

import functools
import os
import queue
import threading
from typing import Any, Callable, Optional, Sequence

import torch

from hvd_tf._torch.ops.operation import on_stream

Task = Callable[[], Any]


class _Threads:
    """Runs each task at once, on an idle thread or a new one.

    A task may wait for a later one, as the callbacks of ``powerSGD_hook`` do. And
    ``ThreadPoolExecutor`` would wait at exit for tasks that wait for the peers.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, task: Task) -> None:
        self._tasks.put(task)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="hvd_tf futures", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._tasks.get()()
            self._idle.release()


@functools.lru_cache(maxsize=None)
def _threads(pid: int) -> _Threads:
    """By process, since a forked child has none of its parent's threads."""
    return _Threads()


def in_background(task: Task) -> None:
    """Runs a task that raises nothing."""
    _threads(os.getpid()).submit(task)


class Lane:
    """Runs tasks that raise nothing in order, so that many pending calls need only one thread."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    def submit(self, task: Task) -> None:
        with self._lock:
            self._tasks.put(task)
            was_running, self._is_running = self._is_running, True
        if not was_running:
            in_background(self._drain)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if self._tasks.empty():
                    self._is_running = False
                    return
            self._tasks.get()()


def of(
    wait: Task,
    tensors: Sequence[torch.Tensor],
    lane: Optional[Lane] = None,
    after_callbacks: Optional[Task] = None,
) -> Any:
    """A future of what ``wait`` returns or raises. Without a lane, it waits on its own thread."""
    devices = list({tensor.device: None for tensor in tensors if tensor.is_cuda})
    future: Any = torch.futures.Future(devices=devices)
    # A future records its events on the completing thread's current streams. If that were the
    # caller's, the rest of its backward pass would wait for this call.
    stream = torch.cuda.Stream(devices[0], priority=-1) if devices else None

    def complete(setter: Callable[[Any], None], outcome: Any) -> None:
        try:
            with on_stream(stream):
                setter(outcome)  # runs the callbacks
        finally:
            if after_callbacks:
                after_callbacks()

    def wait_and_complete() -> None:
        try:
            with on_stream(stream):
                task = functools.partial(complete, future.set_result, wait())
        except Exception as error:
            task = functools.partial(complete, future.set_exception, error)
        in_background(task)  # a callback must not hold up the lane

    # DDP's C++ side sees an exception only if a callback raises it.
    result = future.then(lambda done: done.value())
    (lane.submit if lane else in_background)(wait_and_complete)
    return result
