"""Runs one job under mpirun, until it ends."""

import contextlib
import ctypes
import math
import os
import secrets
import selectors
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Optional, Sequence

from hvd_tf._launcher import mpirun, output, ssh
from hvd_tf._launcher.plan import Plan

# Ranks tell us things on stderr, after the text in this variable. So we listen on no port.
MARK = "_HVD_TF_MARK"
_KILL_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1

# Takes the rank, the kind of message and its body. It may return bytes for rank 0's input.
Listener = Callable[[int, bytes, bytes], Optional[bytes]]


def launch(
    plan: Plan,
    program: Sequence[str],
    listener: Optional[Listener] = None,
    python: str = sys.executable,
) -> int:
    """Returns the status of the first rank that failed, or 0."""
    launcher = mpirun.find(python)
    with tempfile.TemporaryDirectory(prefix="hvdrun-") as name:
        folder = Path(name)
        agent = ssh.write_agent(plan, folder)
        ssh.check_hosts(plan, agent)
        command, env = mpirun.command(launcher, plan, agent, folder)
        mark = f"hvdrun-{secrets.token_hex(8)}"
        # Open MPI puts its own folder first, which would hide a virtual environment's python.
        path = shlex.quote(env.get("PATH", os.defpath))
        # As one argument, since mpirun takes a lone ":" for its own. And mpiruns differ in
        # whether they end a job when a rank fails, and in the status that they then give.
        script = (
            f"{mpirun.RANK_VARIABLES} {MARK}={mark} PATH={path}; "
            f"(exec {' '.join(map(shlex.quote, program))}); "
            f's=$?; [ $s = 0 ] || echo "{mark} exit $s" >&2; exit $s'
        )
        command += ["/bin/sh", "-c", script]
        if plan.verbose:
            print("hvdrun:", *map(shlex.quote, command), file=sys.stderr)
        printer = output.Printer(plan)
        prctl = ctypes.CDLL(None).prctl
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE if listener else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # a second Ctrl-C would make Open MPI abandon its ranks
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        ) as process:
            return _Job(process, launcher, printer, mark.encode(), listener).wait()


class _Job:
    def __init__(
        self,
        process: Any,
        launcher: mpirun.Mpirun,
        printer: output.Printer,
        mark: bytes,
        listener: Optional[Listener],
    ) -> None:
        self._process, self._printer, self._mark, self._listener = process, printer, mark, listener
        self._selector = selectors.DefaultSelector()
        for name in ("stdout", "stderr"):
            sorter = output.Sorter(launcher.tag_padding)
            self._selector.register(getattr(process, name), selectors.EVENT_READ, (name, sorter))
        self._grace_seconds = launcher.grace_seconds
        self._status = 0
        self._deadline = math.inf

    def wait(self) -> int:
        try:
            self._relay()
        finally:
            for stop in (self._process.terminate, self._process.kill):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(0 if self._selector.get_map() else _KILL_SECONDS)
                    break
                stop()
                self._deadline = time.monotonic() + _KILL_SECONDS
                self._relay()
            self._selector.close()
        status = self._process.wait()
        return self._status or (128 - status if status < 0 else status)

    def _relay(self) -> None:
        while self._selector.get_map() and time.monotonic() < self._deadline:
            for key, _ in self._selector.select(0.2):
                data = os.read(key.fd, 1 << 16)
                if not data:
                    self._selector.unregister(key.fileobj)
                name, sorter = key.data
                for rank, line in sorter.feed(data):
                    self._read(name, rank, line)

    def _read(self, stream: str, rank: Any, line: bytes) -> None:
        text, mark, message = line.partition(self._mark + b" ")
        if not mark or rank is None:
            return self._printer.show(stream, rank, line)
        if text:
            self._printer.show(stream, rank, text + b"\n")
        kind, _, body = message.strip().partition(b" ")
        if kind == b"exit" and self._deadline == math.inf:
            self._status, self._deadline = int(body), time.monotonic() + self._grace_seconds
            print(f"hvdrun: rank {rank} exited with status {self._status}.", file=sys.stderr)
        reply = self._listener and self._listener(rank, kind, body)
        if reply:
            self._process.stdin.write(reply)
            self._process.stdin.flush()
