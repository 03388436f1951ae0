"""Ends the whole job when this rank fails.

Otherwise the failed rank would wait in MPI_Finalize for peers that are waiting for it.
"""

import atexit
import functools
import os
import socket
import sys
import traceback
from typing import Any, Callable, NoReturn

from hvd_tf._core.binding import library

# Time for the script's own exit handlers, after which even a thread that never ends is cut off.
_GRACE_SECONDS = 0.5

_has_failed = False


@functools.lru_cache(maxsize=None)
def install(world_rank: int, world_size: int, shutdown: Callable[[], None]) -> None:
    pid = os.getpid()

    @atexit.register
    def leave() -> None:
        # After a failure, the peers' own tracebacks would only bury the first.
        if not _has_failed:
            shutdown()

    if world_size == 1:
        return

    def fail(status: int, how: str, details: str = "") -> None:
        global _has_failed
        if _has_failed or os.getpid() != pid:
            return
        _has_failed = True
        library.engine().hvdtf_abort_after(_GRACE_SECONDS, status)
        from mpi4py.run import set_abort_status

        set_abort_status(status)
        where = f"rank {world_rank} on {socket.gethostname()}"
        print(f"{details}hvd_tf: ending the job: {where} {how}.", file=sys.stderr, flush=True)
        sys.stdout.flush()

    _watch_exceptions(fail)
    _watch_sys_exit(fail)


def _watch_exceptions(fail: Callable[..., None]) -> None:
    previous = sys.excepthook

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        try:
            previous(kind, error, trace)
        finally:
            if not hasattr(sys, "ps1"):  # a prompt goes on after an exception
                fail(1, f"failed with {kind.__name__}")

    sys.excepthook = hook


def _watch_sys_exit(fail: Callable[..., None]) -> None:
    """Python shows neither SystemExit to the excepthook nor its status to exit handlers."""
    previous = sys.exit

    class Exit(SystemExit):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            # With no Python frame below, it is the interpreter that asks: nobody caught this.
            if name == "code" and sys._getframe().f_back is None:
                status = value if isinstance(value, int) else 1
                fail(status % 256 or 1, f"called sys.exit({value!r})", self.stack)
            return value

        stack = ""

    @functools.wraps(previous)
    def exit(status: Any = None) -> NoReturn:
        if status is None or status == 0:
            previous(status)
        error = Exit(status)
        frames = traceback.format_stack(sys._getframe(1))
        error.stack = "Traceback (most recent call last):\n" + "".join(frames)
        raise error

    sys.exit = exit  # type: ignore[assignment]
