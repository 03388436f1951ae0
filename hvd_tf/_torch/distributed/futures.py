"""Completes PyTorch futures in the background.

One thread waits for the collectives. Others run the futures' callbacks, since a callback may
itself wait for a future, as those of ``powerSGD_hook`` do.
"""

import functools
import os
import queue
import threading
from typing import Any, Callable, Optional, Sequence

import torch

Task = Callable[[], Any]


class _Threads:
    """Runs tasks in order on one thread, or if elastic, each at once on a thread that is idle.

    ``ThreadPoolExecutor`` would not do: it waits at exit for tasks that wait for the peers.
    """

    def __init__(self, name: str, is_elastic: bool) -> None:
        self._name, self._is_elastic = name, is_elastic
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        if not is_elastic:
            self._add_thread()

    def submit(self, task: Task) -> None:
        self._tasks.put(task)
        if self._is_elastic and not self._idle.acquire(blocking=False):
            self._add_thread()

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._tasks.get()()
            self._idle.release()


@functools.lru_cache(maxsize=None)
def _threads(name: str, is_elastic: bool, pid: int) -> _Threads:
    """By process, since a forked child has none of its parent's threads."""
    return _Threads(f"hvd_tf {name}", is_elastic)


def in_background(task: Task) -> None:
    """Runs a task that raises nothing, after those given earlier."""
    _threads("futures", False, os.getpid()).submit(task)


def of(wait: Task, tensors: Sequence[torch.Tensor], after_callbacks: Optional[Task] = None) -> Any:
    """A future of what ``wait`` returns or raises."""
    devices = list({tensor.device for tensor in tensors if tensor.is_cuda})
    future: Any = torch.futures.Future(devices=devices)

    def complete(setter: Callable[[Any], None], outcome: Any) -> None:
        try:
            setter(outcome)  # runs the callbacks
        finally:
            if after_callbacks:
                after_callbacks()

    def wait_and_complete() -> None:
        try:
            task = functools.partial(complete, future.set_result, wait())
        except Exception as error:
            task = functools.partial(complete, future.set_exception, error)
        _threads("callbacks", True, os.getpid()).submit(task)

    # DDP's C++ side sees an exception only if a callback raises it.
    result = future.then(lambda done: done.value())
    in_background(wait_and_complete)
    return result
