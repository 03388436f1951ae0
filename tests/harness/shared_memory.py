"""A /dev/shm that only this process and its children see, so that every file in it is theirs."""

import ctypes
import functools
import os

FOLDER = "/dev/shm"
_CLONE_NEWNS, _MS_REC, _MS_PRIVATE = 0x20000, 0x4000, 0x40000


@functools.lru_cache(maxsize=None)
def isolate():
    """Returns whether it worked, which takes root. Call it first from the main thread."""
    libc = ctypes.CDLL(None)
    private, no_flags = ctypes.c_ulong(_MS_REC | _MS_PRIVATE), ctypes.c_ulong(0)
    return (
        libc.unshare(_CLONE_NEWNS) == 0
        # Otherwise the next mount would also cover the machine's own /dev/shm.
        and libc.mount(b"none", b"/", None, private, None) == 0
        and libc.mount(b"tmpfs", FOLDER.encode(), b"tmpfs", no_flags, None) == 0
    )


def files():
    """Empty where /dev/shm is the whole machine's, since nothing there says whose a file is."""
    return set(os.listdir(FOLDER)) if isolate() else set()
