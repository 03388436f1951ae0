"""Starting and stopping the timeline, and the one clock on which all ranks record."""

import os
import time
from typing import Any, Optional

import numpy as np

from hvd_tf._core import job, settings
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import mpi

_ROUND_TRIPS = 20
_TAG = 1001  # not one of the engine's, whose communicator this is

# When rank 0 called init, on this rank's clock. None if the job has no timeline.
_zero: Optional[int] = None


def prepare(comm: Any) -> None:
    """A collective on a new job's ranks, for which rank 0's settings count."""
    global _zero
    path, marks = mpi.gather(comm, settings.timeline())[0]
    _zero = _common_zero(comm) if path else None
    if not path:
        return
    records, file, problem = path != "DYNAMIC", -1, None
    try:
        file = _open(path) if records else -1
    except OSError as error:
        problem = str(error)
    problem = mpi.gather(comm, problem)[0]
    if problem:
        raise ValueError(f"Rank 0 cannot write to HOROVOD_TIMELINE={path!r}: {problem}")
    _set(records, file, marks, tells_others=False)
    comm.Barrier()


def start_timeline(file_path: Any, mark_cycles: bool = False) -> None:
    """Records all ranks into a file on rank 0. Call it there, or on every rank."""
    job.current()
    if _zero is None:
        raise ValueError("start_timeline needs HOROVOD_TIMELINE=DYNAMIC, or a file, before init.")
    stop_timeline()
    _set(True, _open(file_path), mark_cycles)


def stop_timeline() -> None:
    """On rank 0, it returns when the file holds every rank's events."""
    job.current()
    if _zero is not None:
        _set(False)


def _open(path: Any) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666) if job.rank() == 0 else -1


def _set(records: bool, file: int = -1, marks: bool = False, tells_others: bool = True) -> None:
    is_root = job.rank() == 0
    wish = library.Timeline(records, file, marks and is_root, tells_others and is_root, _zero)
    library.check(library.engine().hvdtf_set_timeline(wish))


def _common_zero(comm: Any) -> int:
    """Each rank asks rank 0 for the time, and trusts the quickest answer."""
    zero, elapsed, samples = time.monotonic_ns(), np.zeros(1, np.int64), []
    for rank in range(1, comm.size):
        for _ in range(_ROUND_TRIPS):
            if comm.rank == 0:
                comm.Recv(elapsed, rank, _TAG)
                elapsed[0] = time.monotonic_ns() - zero
                comm.Send(elapsed, rank, _TAG)
            elif comm.rank == rank:
                asked = time.monotonic_ns()
                comm.Send(elapsed, 0, _TAG)
                comm.Recv(elapsed, 0, _TAG)
                trip = time.monotonic_ns() - asked
                samples.append((trip, asked + trip // 2 - int(elapsed[0])))
    return min(samples)[1] if samples else zero
