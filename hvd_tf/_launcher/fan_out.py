"""Runs a command for each of many hosts, all at once, with no thread or descriptor for each."""

import contextlib
import itertools
import os
import subprocess
import threading
import time
from pathlib import Path
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence

_READY = "hvdrun-ready"
# Shell text that waits for the release. All commands share one input, whose end is the release.
AWAIT_RELEASE = f"echo {_READY}; read _"
# The release does not wait for a host that is this much later than all the others.
_STRAGGLER_SECONDS = 2
_POLL_SECONDS = 0.01
_MOST_HOSTS_NAMED = 20
_numbers = itertools.count()  # of the commands, for their files


class Result(NamedTuple):
    output: str
    problem: Optional[str]


class _Command:
    """Its output goes to files. A command that cannot start counts as one that has failed."""

    def __init__(self, words: Sequence[str], gate: int, stem: Path) -> None:
        self._output, self._errors = stem.with_suffix(".out"), stem.with_suffix(".err")
        self._process: Optional[subprocess.Popen] = None
        try:
            with open(self._output, "wb") as output, open(self._errors, "wb") as errors:
                # A session of its own keeps it out of the reach of Ctrl-C.
                self._process = subprocess.Popen(
                    words, stdin=gate, stdout=output, stderr=errors, start_new_session=True
                )
        except OSError as error:
            self._obstacle = str(error)

    def is_ready(self) -> bool:
        return self.has_ended() or _READY.encode() in self._output.read_bytes()

    def has_ended(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def end(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        for path in self._output, self._errors:
            with contextlib.suppress(OSError):
                path.unlink()

    def result(self, seconds: float) -> Result:
        if self._process is None:
            return Result("", self._obstacle)
        if not self.has_ended():
            return Result("", f"no answer in {seconds:g} s")
        status, errors = self._process.returncode, self._errors.read_text(errors="replace").strip()
        problem = errors or f"exit status {status}" if status else None
        return Result(self._output.read_text(errors="replace"), problem)


def run(
    commands: Mapping[str, Sequence[str]],
    folder: Path,
    seconds: float,
    cancelled: threading.Event,
    on_release: Optional[Callable[[], None]] = None,
) -> Dict[str, Result]:
    """Waits until all have ended, or none has for ``seconds``.

    With ``on_release``, the commands begin with ``AWAIT_RELEASE``, and go on when it is called.
    It makes only files in ``folder``, since a disk that is full refuses a new folder first.
    """
    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        started: List[_Command] = []
        with open(writer, "wb") as gate:
            if not on_release:
                gate.close()
            for words in commands.values():
                started.append(_Command(words, reader, folder / str(next(_numbers))))
                stack.callback(started[-1].end)
            if on_release:
                _wait(started, _Command.is_ready, _STRAGGLER_SECONDS, cancelled)
        if on_release:
            on_release()
        _wait(started, _Command.has_ended, seconds, cancelled)
        return {host: command.result(seconds) for host, command in zip(commands, started)}


def _wait(
    commands: List[_Command],
    is_done: Callable[[_Command], bool],
    seconds: float,
    cancelled: threading.Event,
) -> None:
    """The time counts from the last progress, so that a large job needs no longer a limit."""
    deadline = time.monotonic() + seconds
    while commands and time.monotonic() < deadline and not cancelled.wait(_POLL_SECONDS):
        waiting = [command for command in commands if not is_done(command)]
        if len(waiting) < len(commands):
            commands, deadline = waiting, time.monotonic() + seconds


def problems(results: Mapping[str, Result]) -> str:
    """A line for each host that has failed, to follow a colon."""
    lines = [f"\n  {host}: {each.problem}" for host, each in results.items() if each.problem]
    if len(lines) > _MOST_HOSTS_NAMED:
        lines[_MOST_HOSTS_NAMED:] = [f"\n  and {len(lines) - _MOST_HOSTS_NAMED} more"]
    return "".join(lines)
