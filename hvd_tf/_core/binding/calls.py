"""Collectives on raw memory, for Python objects and for frameworks that need no compiled shim."""

import ctypes
import functools
import itertools
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

from hvd_tf._core.binding import library
from hvd_tf._core.errors import HorovodInternalError

# The dtype's code, the shape, the bytes, and the addresses of the input and the output.
Buffer = Tuple[int, Sequence[int], int, int, Optional[int]]
# Makes the output of this index with this many rows, of which this rank's start there.
Allocator = Callable[[int, int, int], int]

# Keeps a call's memory alive even if its caller is interrupted.
_unfinished: Dict[int, "Call"] = {}
_numbers = itertools.count(1)


@functools.lru_cache(maxsize=None)
def dtype_code(name: str) -> int:
    return library.engine().hvdtf_dtype(name.encode())


class Call:
    """One request in flight. ``fields`` are those of ``library.Request``."""

    def __init__(
        self,
        kind: int,
        name: str,
        origin: str,
        buffers: Sequence[Buffer] = (),
        memory: Any = None,
        allocate: Optional[Allocator] = None,
        wire: int = -1,
        prescale: float = 1.0,
        postscale: float = 1.0,
        **fields: Any,
    ) -> None:
        self._engine = library.engine()
        self._memory, self._allocate = memory, (allocate, fields.get("answer"))
        self._outcome: Optional[Tuple[int, str]] = None
        self._number = next(_numbers)
        array: Any = library.Tensor * len(buffers)
        tensors = array(
            *[
                (code, len(shape), (ctypes.c_int64 * len(shape))(*shape), size, source, target)
                for code, shape, size, source, target in buffers
            ]
        )
        key = name.encode()
        request = library.Request(
            key,
            len(key),
            origin.encode(errors="replace"),
            kind,
            wire=wire,
            prescale=prescale,
            postscale=postscale,
            tensors=tensors,
            tensor_count=len(buffers),
            context=self._number,
            allocate=_allocate,
            **fields,
        )
        _unfinished[self._number] = self
        self._handle = self._engine.hvdtf_begin(request)
        if not self._handle:
            raise MemoryError(f"No memory to start the collective {name!r}.")
        # What this rank alone can tell is wrong fails at the call.
        if self.is_done() and self._status() in (library.INVALID, library.NOT_RUNNING):
            self.wait()

    def __del__(self) -> None:
        if getattr(self, "_handle", None):
            self._engine.hvdtf_release(self._handle)

    def _status(self, seconds: float = 0) -> int:
        if self._outcome is None:
            status = self._engine.hvdtf_wait(self._handle, seconds)
            if status < 0:
                return status
            message = self._engine.hvdtf_message(self._handle) if status else b""
            self._outcome = status, message.decode(errors="replace")
            _unfinished.pop(self._number, None)
        return self._outcome[0]

    def is_done(self) -> bool:
        return self._status() >= 0

    def wait(self) -> None:
        while self._outcome is None:
            self._status(0.1)  # in slices, so that Python can handle Ctrl-C
        status, message = self._outcome
        if status != library.OK:
            raise (ValueError if status == library.INVALID else HorovodInternalError)(message)


@library.Allocate
def _allocate(number: int, index: int, rows: int, first_row: int, size: int) -> Optional[int]:
    allocate: Any = _unfinished[number]._allocate[0]
    try:
        return allocate(index, rows, first_row)
    except (MemoryError, RuntimeError):  # the engine reports it
        return None
