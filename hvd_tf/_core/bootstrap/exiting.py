"""Ends the whole job when this rank fails, but lets the peers finish when a signal stops them all.

Without this, a failed rank would wait in MPI_Finalize for peers that are waiting for it.
"""

import atexit
import contextlib
import functools
import math
import multiprocessing.util
import os
import socket
import sys
import threading
from typing import Callable

from hvd_tf._core import settings
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import driver_link, mpi, stop_signals, uncaught
from hvd_tf._core.restarts import handover

# Time for the script's own exit handlers, after which even a thread that never ends is cut off.
_GRACE_SECONDS = 0.5


@functools.lru_cache(maxsize=None)
def install(
    world_rank: int, world_size: int, shutdown: Callable[[], None], close: Callable[[], None]
) -> None:
    handler = _ExitHandler(world_rank, shutdown, close)
    atexit.register(handler.at_exit)
    if multiprocessing.current_process().name != "MainProcess":
        multiprocessing.util.Finalize(None, handler.at_end_of_child, exitpriority=-100)
    if world_size > 1:
        stop_signals.watch()
        uncaught.watch(handler.on_failure)


@functools.lru_cache(maxsize=None)
def install_elastic(shutdown: Callable[[], None]) -> None:
    """A worker that fails ends alone. One that finishes stays until its peers need it no more."""
    pid = os.getpid()

    def at_exit() -> None:
        if os.getpid() == pid:
            shutdown()
            reply = driver_link.connect().ask("leave")
            if reply["kind"] == "refuse":  # the job is to restart
                handover.stop(reply["reason"])

    def on_failure(status: int, how: str, stack: str) -> None:
        if os.getpid() == pid:
            if handover.has_lost_peer():
                handover.stop(f"it {how} after the engine had failed.")
            atexit.unregister(at_exit)
            library.engine().hvdtf_abort_after(_GRACE_SECONDS, status)

    atexit.register(at_exit)
    uncaught.watch(on_failure)


class _ExitHandler:
    def __init__(self, rank: int, shutdown: Callable[[], None], close: Callable[[], None]) -> None:
        self._where = f"rank {rank} on {socket.gethostname()}"
        self._shutdown, self._close = shutdown, close
        self._pid = os.getpid()
        self._is_aborting = self._is_stopping = False

    def on_failure(self, status: int, how: str, stack: str) -> None:
        if self._is_aborting or self._is_stopping or os.getpid() != self._pid:
            return
        signals = stop_signals.received(status)
        if signals:
            self._stop(status, f"{how} after {max(signals).name}")
        else:
            self._abort(status, how, stack)

    def _abort(self, status: int, how: str, stack: str) -> None:
        from mpi4py.run import set_abort_status

        self._is_aborting = True
        library.engine().hvdtf_abort_after(_GRACE_SECONDS, status)
        set_abort_status(status)
        print(f"{stack}hvd_tf: ending the job: {self._where} {how}.", file=sys.stderr, flush=True)
        sys.stdout.flush()

    def _stop(self, status: int, how: str) -> None:
        """The peers have had the same signal, and may be saving. Exiting now would kill them."""
        self._is_stopping = True
        seconds = settings.stop_seconds()
        if math.isfinite(seconds):
            message = (
                f"ending the job: {self._where} {how}, and the ranks have not all finished in "
                f"the {seconds:g} s of {settings.STOP_VARIABLE}."
            )
            library.engine().hvdtf_announce_after(seconds, message.encode())
            library.engine().hvdtf_abort_after(seconds, status)
        self._shutdown()  # releases the peers that wait for this rank in a collective

    def at_end_of_child(self) -> None:
        """A forked child of ``multiprocessing`` runs no exit handlers, and would seem to die."""
        error = sys.exc_info()[1]
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.at_exit()

    def at_exit(self) -> None:
        # While aborting, a shutdown would make the peers bury the first traceback under theirs.
        if self._is_aborting:
            return
        self._shutdown()
        if os.getpid() != self._pid:
            return
        if threading.current_thread() is threading.main_thread():
            stop_signals.ignore_from_now_on()
        # `raise SystemExit` does not reach on_failure, so a terminating signal is enough.
        is_stopping = self._is_stopping or stop_signals.received() & stop_signals.TERMINATING
        if is_stopping and not mpi.start().Is_finalized():
            with contextlib.suppress(RuntimeError):  # it reports that a peer is exiting too
                self._close()
        mpi.finalize_if_from_store(self._close)
