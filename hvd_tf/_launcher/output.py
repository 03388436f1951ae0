"""Turns mpirun's output into whole lines that carry their rank."""

import collections
import contextlib
import re
import sys
import time
from pathlib import Path
from typing import Dict, Iterator, Optional, Tuple

from hvd_tf._launcher import mpirun
from hvd_tf._launcher.plan import Plan

Line = Tuple[Optional[int], bytes]  # mpirun's own have no rank

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


class Sorter:
    """One of mpirun's streams. It mixes pieces of the ranks' lines, each with a tag before it."""

    def __init__(self, tag_padding: int) -> None:
        self._padding = tag_padding
        self._unread = b""
        self._rank: Optional[int] = None
        self._unfinished: Dict[Optional[int], bytes] = collections.defaultdict(bytes)

    def feed(self, data: bytes) -> Iterator[Line]:
        """Empty data means the end."""
        text = self._unread + data
        # What follows the last line end may stop in the middle of a tag.
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if data else len(text)
        self._unread = text[end:]
        for index, piece in enumerate(mpirun.TAG.split(text[:end])):
            if index % 2:
                self._rank = int(piece)
            else:
                yield from self._take(piece[self._padding :] if index else piece)
        if not data:
            yield from ((rank, rest + b"\n") for rank, rest in self._unfinished.items() if rest)

    def _take(self, piece: bytes) -> Iterator[Line]:
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        for line in _LINE.findall(piece, 0, end):
            yield self._rank, self._unfinished.pop(self._rank, b"") + line
            if line.endswith(b"\n"):
                self._rank = None
        self._unfinished[self._rank] += piece[end:]


class Printer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        for rank in range(plan.size if plan.output_folder else 0):
            self._folder(rank).mkdir(parents=True, exist_ok=True)
            for stream in ("stdout", "stderr"):
                (self._folder(rank) / stream).write_bytes(b"")

    def _folder(self, rank: int) -> Path:
        width = len(str(self._plan.size - 1))
        return Path(str(self._plan.output_folder), f"rank.{rank:0{width}}")

    def show(self, stream: str, rank: Optional[int], line: bytes) -> None:
        if rank is not None:
            stamp = time.asctime() if self._plan.timestamps else ""
            line = f"{stamp}[{rank}]<{stream}>:".encode() + line
            if self._plan.output_folder:
                with open(self._folder(rank) / stream, "ab") as file:
                    file.write(line)
        console = getattr(sys, stream)
        with contextlib.suppress(BrokenPipeError):  # `| head` must not end the training
            console.write(line.decode(errors="backslashreplace"))
            console.flush()
