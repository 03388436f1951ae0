"""Starting and stopping the timeline, and the one clock on which all ranks record."""

import os
import socket
from typing import Any, Optional

from hvd_tf._core import job, settings
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap.communicator import Communicator
from hvd_tf._core.trace_events import EventWriter

# None if the job has no timeline.
_writer: Optional[EventWriter] = None


def prepare(comm: Communicator) -> None:
    """A collective on a new job's ranks, for which rank 0's settings count."""
    global _writer
    if _writer is not None:
        _writer.stop()
        _writer = None
    path, marks = comm.gather(settings.timeline())[0]
    if not path:
        return
    _writer = EventWriter(comm.rank, comm.size, socket.gethostname(), comm.common_zero())
    _writer.start()
    records, file, problem = path != "DYNAMIC", -1, None
    try:
        file = _open(path) if records else -1
    except OSError as error:
        problem = str(error)
    problem = comm.gather(problem)[0]
    if problem:
        raise ValueError(f"Rank 0 cannot write to HOROVOD_TIMELINE={path!r}: {problem}")
    _set(records, file, marks, tells_others=False)
    comm.barrier()


def start_timeline(file_path: Any, mark_cycles: bool = False) -> None:
    """Records every rank's collectives into a file on rank 0. Call it there, or on every rank.

    Args:
        file_path: The file to write, as Chrome trace events.
        mark_cycles: Whether to mark the start of each batch.

    Raises:
        ValueError: Before ``init``, or if ``HOROVOD_TIMELINE`` was not set at ``init``.
        OSError: On rank 0, if the file cannot be opened.

    Example:
        >>> hvd.start_timeline("trace.json")
    """
    job.current()
    if _writer is None:
        raise ValueError("start_timeline needs HOROVOD_TIMELINE=DYNAMIC, or a file, before init.")
    stop_timeline()
    _set(True, _open(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stops recording. On rank 0, it returns when the file holds every rank's events.

    Raises:
        ValueError: Before ``init``.

    Example:
        >>> hvd.stop_timeline()
    """
    job.current()
    if _writer is not None:
        _set(False)


def _open(path: Any) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666) if job.rank() == 0 else -1


def _set(records: bool, file: int = -1, marks: bool = False, tells_others: bool = True) -> None:
    is_root = job.rank() == 0
    if records and _writer is not None:
        _writer.marks_batches = marks and is_root
    wish = library.Timeline(records, file, tells_others and is_root)
    library.check(library.engine().hvdtf_set_timeline(wish))
