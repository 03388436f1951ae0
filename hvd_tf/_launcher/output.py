"""Turns mpirun's output into whole lines that carry their rank."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path
from typing import Dict, Iterator, Optional, Set, Tuple

from hvd_tf._launcher import compat
from hvd_tf._launcher.plan import Plan

Line = Tuple[Optional[int], bytes]  # mpirun's own lines have no rank

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_ENDS = (b"\n", b"\r")


class Demultiplexer:
    """One of mpirun's streams. It mixes pieces of the ranks' lines, each with a tag before it."""

    def __init__(self, tag_padding: int, tags_every_line: bool = True) -> None:
        self._tags_every_line = tags_every_line
        self._padding = tag_padding
        self._unread = b""
        self._rank: Optional[int] = None
        self._unfinished: Dict[Optional[int], bytes] = {}
        # For each rank whose last line ended in a carriage return, when it last wrote.
        self._redrawing: Dict[Optional[int], float] = {}

    def feed(self, data: bytes) -> Iterator[Line]:
        """Yields the finished lines. Empty data means the end of the stream."""
        text = self._unread + data
        cut_tag = data and compat.START_OF_TAG.search(text, max(0, len(text) - 512))
        end = cut_tag.start() if cut_tag else len(text)
        self._unread = text[end:]
        for index, piece in enumerate(compat.TAG.split(text[:end])):
            if index % 2:
                self._rank = int(piece)
            else:
                yield from self._take(piece[self._padding :] if index else piece)
        if not data:
            yield from ((rank, rest + b"\n") for rank, rest in self._unfinished.items() if rest)

    def progress_updates(self, idle_seconds: float, mark: bytes) -> Iterator[Line]:
        """Yields unfinished text that follows a carriage return, once its rank has paused.

        A progress bar starts each update that way, and ends it only by starting the next. Text
        with the ``mark`` of a message to the launcher stays until it is complete.
        """
        for rank, written_at in self._redrawing.items():
            text = self._unfinished.get(rank)
            if text and mark not in text and time.monotonic() - written_at > idle_seconds:
                yield rank, self._unfinished.pop(rank)

    def _take(self, piece: bytes) -> Iterator[Line]:
        end = max(map(piece.rfind, _ENDS)) + 1
        for line in _LINE.findall(piece, 0, end):
            yield self._rank, self._unfinished.pop(self._rank, b"") + line
            if line.endswith(b"\n"):
                self._redrawing.pop(self._rank, None)
                self._rank = None if self._tags_every_line else self._rank
            else:
                self._redrawing[self._rank] = 0
        self._unfinished[self._rank] = self._unfinished.get(self._rank, b"") + piece[end:]
        if self._rank in self._redrawing:
            self._redrawing[self._rank] = time.monotonic()


class Printer:
    """Writes to the console and the ranks' files. Text without a line end is continued later."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._open_in_files: Set[Tuple[str, int]] = set()
        self._open_on_console: Optional[Tuple[str, Optional[int]]] = None
        self._has_lost_output = False
        for rank in range(plan.size):  # before the job starts, a failure is still an error
            self._make_files(rank)

    def add_rank(self, rank: int) -> None:
        """For one that joins a running job."""
        with self._surviving_failure():
            self._make_files(rank)

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        """A full disk must not end the training. Later lines are tried again."""
        try:
            yield
        except OSError as error:
            if not self._has_lost_output:
                self._has_lost_output = True
                notice = (
                    f"hvdrun: cannot write to {self._plan.output_folder} ({error}). The job goes "
                    "on, but its files will lack some output.\n"
                )
                self.show("stderr", None, os.fsencode(notice))

    def _make_files(self, rank: int) -> None:
        if self._plan.output_folder:
            self._folder(rank).mkdir(parents=True, exist_ok=True)
            for stream in ("stdout", "stderr"):
                (self._folder(rank) / stream).write_bytes(b"")

    def show(self, stream: str, rank: Optional[int], text: bytes) -> None:
        stamp = time.asctime() if self._plan.timestamps else ""
        prefix = b"" if rank is None else f"{stamp}[{rank}]<{stream}>:".encode()
        if rank is not None and self._plan.output_folder:
            self._append(stream, rank, prefix, text)
        if self._open_on_console == (stream, rank):
            prefix = b""
        elif self._open_on_console:
            _write(self._open_on_console[0], b"\n")
        self._open_on_console = None if text.endswith(_ENDS) else (stream, rank)
        _write(stream, prefix + text)

    def close(self) -> None:
        """Ends the lines that are still open."""
        for stream, rank in list(self._open_in_files):
            self._append(stream, rank, b"", b"\n")
        if self._open_on_console:
            _write(self._open_on_console[0], b"\n")

    def _append(self, stream: str, rank: int, prefix: bytes, text: bytes) -> None:
        with self._surviving_failure(), open(self._folder(rank) / stream, "ab") as file:
            file.write(text if (stream, rank) in self._open_in_files else prefix + text)
        self._open_in_files.discard((stream, rank))
        if not text.endswith(_ENDS):
            self._open_in_files.add((stream, rank))

    def _folder(self, rank: int) -> Path:
        width = len(str(max(0, self._plan.size - 1)))
        return Path(str(self._plan.output_folder), f"rank.{rank:0{width}}")


def announce(text: str) -> None:
    """A line of the launcher's own."""
    _write("stderr", os.fsencode(f"hvdrun: {text}\n"))


def drop_unwritten() -> None:
    """Python would change the exit status to 120 if it could not flush a stream at its end."""
    for console in filter(None, [sys.stdout, sys.stderr]):
        try:
            console.flush()
        except OSError:
            with contextlib.suppress(OSError):
                console.close()


def _write(stream: str, text: bytes) -> None:
    console = getattr(sys, stream)
    with contextlib.suppress(OSError):  # neither `| head` nor a full disk may end the training
        console.write(text.decode(errors="backslashreplace"))
        console.flush()
