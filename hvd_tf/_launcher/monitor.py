"""Follows a running job: relays its output, passes signals to its ranks, and ends it."""

import collections
import contextlib
import math
import os
import selectors
import signal
import subprocess
import threading
import time
from typing import Any, Callable, Deque, Dict, Iterable, Optional, Set

from hvd_tf._core import settings
from hvd_tf._launcher import compat, output, wrapper
from hvd_tf._launcher.agent import Agent

# Takes the rank, the kind of message and its body. It may return bytes for rank 0's input.
Listener = Callable[[int, bytes, bytes], Optional[bytes]]

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# With the above, every signal that Open MPI's mpirun or Hydra forwards.
_FORWARDED = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT]
_FORWARDED += [signal.SIGTSTP, signal.SIGCONT]
_KILL_SECONDS = 5.0
_POLL_SECONDS = 0.05
_MOST_RANKS_NAMED = 32


class Monitor:
    """We signal the ranks ourselves: Open MPI would kill them a second after passing on SIGTERM."""

    def __init__(
        self,
        process: Any,
        mpirun: compat.Mpirun,
        agent: Agent,
        printer: output.Printer,
        size: int,
        mark: bytes,
        listener: Optional[Listener],
    ) -> None:
        self._process, self._mpirun, self._agent, self._printer = process, mpirun, agent, printer
        self._size, self._mark, self._listener = size, mark, listener
        self._selector = selectors.DefaultSelector()
        for name in ("stdout", "stderr"):
            stream = name, output.Demultiplexer(mpirun.tag_padding, mpirun.tags_every_line)
            self._selector.register(getattr(process, name), selectors.EVENT_READ, stream)
        self._signals: Deque[signal.Signals] = collections.deque()
        self._shells: Dict[int, wrapper.Process] = {}  # by rank
        self._ended: Set[int] = set()
        self._held: Set[int] = set()  # ranks whose program has ended, but whose shell waits for us
        self._released: Set[str] = set()  # the signals whose scripts have been let go
        self._stopped_by: Optional[signal.Signals] = None
        self._status = 0
        self._deadline = math.inf

    def take_over_signals(self) -> None:
        for number in (*_STOPPING, *_FORWARDED):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda n, _: self._signals.append(signal.Signals(n)))

    def wait(self) -> int:
        try:
            self._relay()
        except KeyboardInterrupt:  # in `run`, which leaves the caller's handlers alone
            self._signals.append(signal.SIGINT)
            self._relay()
            raise
        finally:
            self._end()
        status = self._process.wait()
        if self._stopped_by:
            return 128 + self._stopped_by
        return self._status or (128 - status if status < 0 else status)

    def _end(self) -> None:
        running = set(self._shells) - self._ended
        if self._stopped_by and running and self._selector.get_map():
            more = len(running) - _MOST_RANKS_NAMED
            named = f"{sorted(running)[:_MOST_RANKS_NAMED]}{f' and {more} more' * (more > 0)}"
            output.announce(f"killing the ranks that still run: {named}.")
            sender = self._send("KILL", running | self._held)
            # Connecting to thousands of hosts takes longer than the limit, so it counts from then.
            while sender.is_alive() and "KILL" not in self._released:
                sender.join(_POLL_SECONDS)
            sender.join(_KILL_SECONDS)
            # mpirun now ends by itself. Open MPI's crashes if it gets a signal meanwhile.
            self._deadline = time.monotonic() + _KILL_SECONDS
            self._relay(takes_signals=False)
        for stop in (self._process.terminate, self._process.kill):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if self._selector.get_map() else _KILL_SECONDS)
                break
            stop()
            self._deadline = time.monotonic() + _KILL_SECONDS
            self._relay(takes_signals=False)
        self._agent.close()
        self._selector.close()
        self._printer.close()

    def _relay(self, takes_signals: bool = True) -> None:
        while self._selector.get_map() and time.monotonic() < self._deadline:
            for key, _ in self._selector.select(_POLL_SECONDS):
                data = os.read(key.fd, 1 << 16)
                if not data:
                    self._selector.unregister(key.fileobj)
                name, demultiplexer = key.data
                for rank, line in demultiplexer.feed(data):
                    self._read(name, rank, line)
            for key in self._selector.get_map().values():
                name, demultiplexer = key.data
                for rank, text in demultiplexer.progress_updates(_POLL_SECONDS, self._mark):
                    self._printer.show(name, rank, text)
            while takes_signals and self._signals:
                self._on_signal(self._signals.popleft())

    def _read(self, stream: str, rank: Optional[int], line: bytes) -> None:
        text, mark, message = line.partition(self._mark + b" ")
        if not mark or rank is None:
            # After a stop that was asked for, mpirun's complaints about statuses would mislead.
            if rank is not None or not (self._stopped_by and len(self._ended) == self._size):
                self._printer.show(stream, rank, line)
            return
        if text:
            self._printer.show(stream, rank, text + b"\n")
        kind, _, body = message.strip().partition(b" ")
        if kind == b"start":
            pid, _, host = body.partition(b" ")
            self._shells[rank] = os.fsdecode(host), int(pid)
        elif kind in (b"exit", b"terminated", b"hold"):
            self._on_exit(rank, kind, int(body))
        elif self._listener:
            self._process.stdin.write(self._listener(rank, kind, body) or b"")
            self._process.stdin.flush()

    def _on_exit(self, rank: int, kind: bytes, status: int) -> None:
        self._ended.add(rank)
        if kind == b"hold":
            self._held.add(rank)
        # The rank that caused a failure may report it after a rank that only lost its peer.
        is_cause_unknown = not self._status or self._mpirun.is_lost_peer(self._status)
        if kind == b"exit" and status and is_cause_unknown and not self._stopped_by:
            self._status, self._deadline = status, time.monotonic() + self._mpirun.grace_seconds
            output.announce(f"rank {rank} exited with status {status}.")
            if self._listener and not self._mpirun.is_lost_peer(status):
                self._listener(rank, b"exit", b"")
        if self._held and len(self._ended) == self._size:
            self._send("TERM", self._held)
            self._deadline = time.monotonic() + self._mpirun.grace_seconds

    def _on_signal(self, number: signal.Signals) -> None:
        running = set(self._shells) - self._ended
        if number == signal.SIGTSTP:
            self._send("STOP", running).join()
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number not in _STOPPING:
            self._send(number.name[3:], running)
        elif self._stopped_by:
            if number == signal.SIGINT:  # a second Ctrl-C; schedulers may repeat their SIGTERM
                self._deadline = 0
        elif len(self._shells) < self._size:  # the job is still starting, and has nothing to save
            self._stopped_by, self._deadline = number, 0
        else:
            self._stopped_by, seconds = number, settings.stop_seconds()
            self._deadline = min(self._deadline, time.monotonic() + seconds)
            output.announce(
                f"stopping on {number.name}. The ranks have {seconds:g} s to finish "
                f"({settings.STOP_VARIABLE}), or until a second Ctrl-C."
            )
            self._send(self._mpirun.signal_for_ranks(number).name[3:], running, holds=True)

    def _send(self, name: str, ranks: Iterable[int], holds: bool = False) -> threading.Thread:
        """Signals ranks. Returns the thread that does it, since other hosts may be slow."""
        scripts = wrapper.kill_scripts([self._shells[rank] for rank in sorted(ranks)], name, holds)

        def send_here() -> None:
            self._released.add(name)
            if self._agent.has_local_ranks and os.uname().nodename in scripts:
                script = scripts[os.uname().nodename]
                subprocess.run(["/bin/sh", "-c", script], start_new_session=True)

        def report(problems: str) -> None:
            # Slurm sends SIGCONT when it cancels a job, and by then it refuses our srun.
            if name != "CONT":
                output.announce(f"SIG{name} did not reach every host:{problems}")

        return self._agent.run_together(scripts, send_here, report)
