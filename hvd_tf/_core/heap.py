"""Tells glibc when to return freed memory, whose pages the next step would fault in again."""

import ctypes
import functools
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 30
_LARGEST_BLOCK = 32 << 20  # as far as glibc would raise its threshold by itself


@functools.lru_cache(maxsize=None)
def keep_freed_memory() -> None:
    is_users_choice = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    if not is_users_choice:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """After rare work with large buffers, of which each thread's arena would keep some."""
    ctypes.CDLL(None).malloc_trim(0)
