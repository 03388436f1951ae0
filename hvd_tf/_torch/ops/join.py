"""Letting the ranks that have more data go on alone."""

import ctypes

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch.ops.operation import Operation

completed = 0  # joins so far


def run() -> int:
    """Waits until all ranks have joined, and returns the last."""
    global completed
    last = (ctypes.c_int32 * 1)()
    Operation(
        library.JOIN, [], None, global_process_set, answer=last, inline_progress=True
    ).result()
    completed += 1
    return last[0]
