"""Prepares what the engine needs to run a process set."""

import contextlib
import ctypes
import os
from typing import Iterator, Sequence, Tuple

from hvd_tf._core import job, topology
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import segment
from hvd_tf._core.bootstrap.communicator import Communicator


def as_non_member(set_id: int, job_ranks: Sequence[int]) -> library.Set:
    """The set as a rank outside it knows it."""
    size = len(job_ranks)
    return library.Set(set_id, size, (ctypes.c_int32 * size)(*job_ranks), rank=-1)


@contextlib.contextmanager
def as_member(
    comm: Communicator, set_id: int, job_ranks: Sequence[int]
) -> Iterator[Tuple[topology.Topology, library.Set]]:
    """A collective on the members. The engine must take the set inside the block."""
    host_comm = comm.on_this_host()
    found = topology.discover(comm, host_comm)
    result = as_non_member(set_id, job_ranks)
    result.rank, result.comm = comm.rank, comm.handle
    result.hostnames = (ctypes.c_char_p * comm.size)(*map(os.fsencode, found.hostnames))
    result.largest_host = max(found.host_sizes)
    result.has_own_core = (job.current() if set_id else found).own_cores > 0
    size = library.engine().hvdtf_segment_bytes(
        found.local_size, result.largest_host, len(found.host_sizes)
    )
    with segment.shared(host_comm, size) as descriptor:
        leaders = comm.gather(comm.rank if descriptor is None else found.leaders[comm.rank])
        result.leaders = (ctypes.c_int32 * comm.size)(*leaders)
        result.segment_fd = -1 if descriptor is None else descriptor
        yield found, result
    host_comm.barrier()
    host_comm.free()
