"""Completes PyTorch futures, in order, on a thread of ours. Their callbacks run there too."""

import functools
import os
import queue
import threading
from typing import Any, Callable, Sequence

import torch


def of(wait: Callable[[], Any], tensors: Sequence[torch.Tensor]) -> Any:
    devices = list({tensor.device for tensor in tensors if tensor.is_cuda})
    future: Any = torch.futures.Future(devices=devices)
    _queue(os.getpid()).put((wait, future))
    # DDP's C++ side sees an exception only if a callback raises it.
    return future.then(lambda done: done.value())


@functools.lru_cache(maxsize=None)
def _queue(pid: int) -> Any:
    waits: Any = queue.SimpleQueue()

    def complete(wait: Callable[[], Any], future: Any) -> None:
        try:
            value = wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(value)

    def serve() -> None:
        while True:
            complete(*waits.get())

    threading.Thread(target=serve, name="hvd_tf futures", daemon=True).start()
    return waits
