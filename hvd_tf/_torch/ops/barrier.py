"""The collectives that carry no tensor."""

import ctypes
from typing import Any

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch.ops.operation import Operation


def barrier(process_set: Any = global_process_set) -> None:
    Operation(library.BARRIER, [], "<barrier>", process_set, inline_progress=True).result()


def join(device: int = -1) -> int:
    """Says that this rank has no more data, and waits until all have. Returns the last to join.

    A joined rank needs no memory, so ``device`` changes nothing.
    """
    last = (ctypes.c_int32 * 1)()
    Operation(
        library.JOIN, [], None, global_process_set, answer=last, inline_progress=True
    ).result()
    return last[0]
