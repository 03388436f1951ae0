"""Remembers whether a signal has told this rank to stop, whichever handler the script installs."""

import contextlib
import os
import signal
from typing import Optional, Set

TERMINATING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# Schedulers send these ahead of the end, and a script may save and go on.
_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}

_reader: Optional[int] = None
_received: Set[int] = set()


def watch() -> None:
    """Python writes the number of each signal that has a handler to its wakeup descriptor."""
    global _reader
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(ValueError):  # only the main thread may set the descriptor
        previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if previous == -1:
            _reader = reader
            os.register_at_fork(after_in_child=lambda: _detach(writer))
            return
        signal.set_wakeup_fd(previous)  # an event loop needs it
    os.close(reader)
    os.close(writer)


def _detach(writer: int) -> None:
    """Keeps a forked child's signals, such as a pool's SIGTERM, from counting as the rank's."""
    current = signal.set_wakeup_fd(-1)
    if current != writer:
        signal.set_wakeup_fd(current)


def ignore_from_now_on() -> None:
    """Call it at exit, where Python puts the default action back for each signal with a handler.

    A signal that arrives late would then kill a rank that only waits for its peers to finish.
    """
    for number in TERMINATING | _WARNINGS:
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            signal.signal(number, signal.SIG_IGN)


def received(status: int = 0) -> Set[signal.Signals]:
    """The stop signals so far. An exit status of 128 plus a signal's number counts as that one."""
    with contextlib.suppress(BlockingIOError):
        while _reader is not None:
            _received.update(os.read(_reader, 1 << 16))
    return {number for number in TERMINATING | _WARNINGS if number in {*_received, status - 128}}
