"""Requests on raw memory, for Python objects and for frameworks that need no compiled shim."""

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import operator
import time
from typing import Any, Callable, Optional, Sequence, Tuple

from hvd_tf._core.binding import library
from hvd_tf._core.errors import HorovodInternalError

# The dtype's code, the shape, the bytes, and the addresses of the input and the output.
Buffer = Tuple[int, Sequence[int], int, int, Optional[int]]
# Makes the output of this index with this many rows, of which this rank's start there.
Allocator = Callable[[int, int, int], int]

# Keeps a call's memory alive even if its caller is interrupted, or never waits.
_unfinished: "collections.OrderedDict[int, Call]" = collections.OrderedDict()
_numbers = itertools.count(1)
_ROOTS = {library.SEND: "dest_rank", library.RECV: "source_rank"}
_INT32 = range(-(2**31), 2**31)


@functools.lru_cache(maxsize=None)
def dtype_code(name: str) -> int:
    return library.engine().hvdtf_dtype(name.encode())


class Call:
    """One request in flight. ``fields`` are those of ``library.Request``.

    ``is_off_device`` is for a request that ends once it is queued on a GPU. Its memory is kept
    until that function returns True, or until ``release_memory``.
    """

    _handle: Optional[int] = None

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
        is_off_device: Optional[Callable[[], bool]] = None,
        **fields: Any,
    ) -> None:
        # ctypes would wrap these silently.
        for field, argument in (
            ("root", _ROOTS.get(kind, "root_rank")),
            ("reduction", "op"),
            ("process_set",) * 2,
        ):
            if field in fields and operator.index(fields[field]) not in _INT32:
                raise ValueError(f"{argument} is {fields[field]}, which is out of range.")
        _release_finished()
        self._engine = library.engine()
        self._allocation_error: Optional[BaseException] = None
        self._memory, self._allocate = (
            memory,
            (allocate, fields.get("answer"), fields.get("receipt")),
        )
        self._is_off_device = is_off_device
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
            **fields,
        )
        _unfinished[self._number] = self
        self._handle = self._engine.hvdtf_begin(request, _allocate)
        if not self._handle:
            del _unfinished[self._number]
            raise MemoryError(f"No memory to start the collective {name!r}.")
        # What this rank alone can tell is wrong fails at the call.
        if self.status() in (library.INVALID, library.NOT_RUNNING):
            self.wait()

    def __del__(self) -> None:
        if self._handle:
            self._engine.hvdtf_release(self._handle)

    def status(self, seconds: float = 0) -> int:
        """The engine's status, or -1 if the request is still pending after this long."""
        if self._outcome is None:
            status = self._engine.hvdtf_wait(self._handle, seconds)
            if status < 0:
                return status
            message = self._engine.hvdtf_message(self._handle) if status else b""
            self._outcome = status, message.decode(errors="replace")
            if status != library.OK or not self._is_off_device:
                self.release_memory()
        return self._outcome[0]

    def release_memory(self) -> None:
        """From now on, the memory lasts only as long as this object."""
        _unfinished.pop(self._number, None)

    def uses_memory(self) -> bool:
        if not (self._handle and self.is_done()):
            return True
        is_off_device = self._is_off_device
        return bool(is_off_device and self.status() == library.OK and not is_off_device())

    def is_done(self) -> bool:
        return self.status() >= 0

    def cancel(self) -> None:
        """Withdraws the request, unless every rank has asked for it. ``wait`` tells which."""
        self._engine.hvdtf_cancel(self._handle)

    def wait(self, timeout: Optional[float] = None) -> bool:
        """Raises if the request failed. Returns False if it is still pending at the timeout."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._outcome is None:
            left = deadline - time.monotonic()
            # In slices, so that Python can handle Ctrl-C.
            if self.status(min(0.1, max(0, left))) < 0 and left <= 0:
                return False
        status, message = self._outcome
        if status != library.OK:
            kind = ValueError if status == library.INVALID else HorovodInternalError
            raise kind(message) from self._allocation_error
        return True


def _release_finished() -> None:
    """Polls the calls in turn, up to the first that is pending, which keeps each call cheap."""
    # Another thread may empty or change the table at any point.
    with contextlib.suppress(StopIteration, KeyError, RuntimeError):
        while _unfinished:
            number, call = next(iter(_unfinished.items()))
            if call.uses_memory():
                return _unfinished.move_to_end(number)
            _unfinished.pop(number, None)


@library.Allocator
def _allocate(number: int, index: int, rows: int, first_row: int, output: Any) -> None:
    call: Any = _unfinished[number]
    try:
        output[0] = call._allocate[0](index, rows, first_row)
    except BaseException as error:  # the engine reports the missing output
        call._allocation_error = error
