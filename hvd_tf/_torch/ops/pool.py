"""Reuses the memory of large CPU outputs, since page faults cost more than a reduction.

PyTorch cannot resize memory that it did not allocate, so the engine's pool will not do.
"""

import ctypes
import mmap
import threading
from typing import List, Tuple

import torch

from hvd_tf._torch import compat

# From here on, malloc tends to map fresh pages.
MIN_BYTES = 4 << 20
_MAX_BYTES = 2 << 30

_lock = threading.Lock()  # the engine's thread allocates too
_peak_bytes = 0


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self.storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
        self._address = self.storage.data_ptr()
        self._idle_references = self._references()

    def _references(self) -> Tuple[int, int]:
        return compat.references_to(self.storage)

    def is_idle(self) -> bool:
        return self._references() == self._idle_references

    def is_intact(self) -> bool:
        """False once a script has resized it, or shared it with NumPy or another process."""
        return (
            self.storage.data_ptr() == self._address
            and self.storage.nbytes() == self.size
            and self.storage.resizable()
        )

    def ask_for_huge_pages(self) -> None:
        skipped = -self._address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(self._address + skipped), ctypes.c_size_t(self.size - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


_blocks: List[_Block] = []  # the most recently used is last


def take(size: int) -> torch.UntypedStorage:
    """A storage of exactly this many bytes, to which no tensor refers."""
    with _lock:
        for block in reversed(_blocks):
            if block.size == size and block.is_idle() and block.is_intact():
                _blocks.remove(block)
                break
        else:
            _make_room(size)
            block = _Block(size)
            block.ask_for_huge_pages()
        if size <= _MAX_BYTES:
            _blocks.append(block)
        return block.storage


def _make_room(size: int) -> None:
    """Keeps the pool within twice the most that was ever in use, and within ``_MAX_BYTES``."""
    global _peak_bytes
    # Asking for a busy block's address would count as a write to it; see compat.watch_writes.
    intact = [block for block in _blocks if not block.is_idle() or block.is_intact()]
    idle = [block for block in intact if block.is_idle()]
    total = size + sum(block.size for block in intact)
    _peak_bytes = max(_peak_bytes, total - sum(block.size for block in idle))
    for block in idle + [block for block in intact if block not in idle]:
        if total <= min(2 * _peak_bytes, _MAX_BYTES):
            break
        intact.remove(block)
        total -= block.size
    _blocks[:] = intact
