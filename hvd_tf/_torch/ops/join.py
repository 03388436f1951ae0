"""Letting the ranks that have more data go on alone."""

import ctypes

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch.ops.operation import Operation


def run() -> int:
    """Waits until all ranks have joined, and returns the last."""
    last = (ctypes.c_int32 * 1)()
    Operation(
        library.JOIN, [], None, global_process_set, answer=last, inline_progress=True
    ).result()
    return last[0]
