"""Turns this rank's records into Chrome trace events. docs/diagnosing.md describes the format."""

import ctypes
import json
import threading
import zlib
from typing import Any, Dict, Iterator, List, Optional

from hvd_tf._core.binding import library

_POLL_SECONDS = 0.05
# Past this, tensors are announced again, so that ever new names take no more memory.
_MOST_TITLES = 100_000
_encode = json.JSONEncoder(separators=(",", ":")).encode


class EventWriter(threading.Thread):
    """Runs until the engine stops. ``zero`` is the job's start, in this rank's nanoseconds."""

    def __init__(self, rank: int, size: int, hostname: str, zero: int) -> None:
        super().__init__(name="hvd_tf timeline", daemon=True)
        self.marks_batches = False
        self._rank, self._size, self._zero = rank, size, zero
        self._row_name = f"rank {rank} on {hostname}"
        self._stopped = threading.Event()
        self._recording = 0
        self._last_batch: Optional[int] = None
        # For each tensor, when each of this rank's rows is free. Events in a row must not overlap.
        self._rows: Dict[str, List[int]] = {}

    def run(self) -> None:
        engine, records = library.engine(), ctypes.POINTER(library.Record)()
        while not self._stopped.wait(_POLL_SECONDS):
            count = engine.hvdtf_take_records(ctypes.byref(records))
            if count < 0:
                return
            events = (event for i in range(count) for event in self._events(records[i]))
            engine.hvdtf_write_events("".join(f",\n{_encode(event)}" for event in events).encode())

    def stop(self) -> None:
        self._stopped.set()
        self.join()

    def _events(self, record: Any) -> Iterator[Dict[str, Any]]:
        if record.recording != self._recording or len(self._rows) > _MOST_TITLES:
            self._recording, self._rows = record.recording, {}
        title = record.key[: record.key_bytes].decode(errors="replace")
        title = "<unnamed calls>" if title.startswith("<unnamed call") else title
        title = title or "<unnamed messages>"
        rows = self._rows.setdefault(title, [])
        row = next((i for i, end in enumerate(rows) if end <= record.called), len(rows))
        ids = {"pid": zlib.crc32(title.encode()) // 4 + 1, "tid": row * self._size + self._rank + 1}
        if row == len(rows):
            rows.append(0)
            yield {"ph": "M", "name": "process_name", **ids, "args": {"name": title}}
            yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": self._row_name}}
        rows[row] = record.finished

        kind = record.kind.decode().upper()
        called, started = (max(0, t - self._zero) / 1000 for t in (record.called, record.started))
        waited = (record.started - record.called) / 1000
        yield {"ph": "X", "name": f"NEGOTIATE_{kind}", **ids, "ts": called, "dur": waited}
        # The report reads the events that have a "tensor", and expects them from every member.
        is_collective = record.peer < 0
        args: Dict[str, Any] = {"tensor" if is_collective else "message": title}
        args.update(rank=self._rank, set=record.process_set)
        args.update({"number": record.number} if is_collective else {"peer": record.peer})
        args.update(bytes=record.bytes, waited=waited)
        moved = (record.finished - record.started) / 1000
        yield {"ph": "X", "name": kind, **ids, "ts": started, "dur": moved, "args": args}
        if self.marks_batches and is_collective and self._last_batch != record.started:
            self._last_batch = record.started
            yield {"ph": "i", "name": "CYCLE_START", **ids, "ts": started, "s": "g"}
