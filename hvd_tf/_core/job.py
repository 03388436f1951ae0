"""Starting and stopping the job, and this rank's place in it."""

import contextlib
import ctypes
import math
import os
import socket
from typing import Any, Iterator, List, Optional

from hvd_tf._core import exiting, gpu, library, mpi, segment, settings, topology
from hvd_tf._core.process_sets import global_process_set

_topology: Optional[topology.Topology] = None
# The engine's communicators. It uses them until it is closed, which is after shutdown.
_comms: List[Any] = []


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Connects the ranks. Every rank must call it; without a launcher, the job has one rank.

    ``comm`` limits the job to an mpi4py communicator, or to a list of world ranks in that order.
    """
    if _topology is not None:
        return
    if process_sets:
        raise NotImplementedError(f"Only the global process set exists; got {process_sets!r}.")
    limits = settings.stall_limits()
    with _notice_if_slow(limits.report):
        MPI = mpi.start()
        exiting.install(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, shutdown)
        library.check(library.engine().hvdtf_close())
        while _comms:
            _comms.pop().Free()
        _comms.append(_communicator(MPI, comm))
        _comms.append(_comms[0].Dup())
        _start(MPI, limits)
    global_process_set.ranks, global_process_set._rank = list(range(size())), rank()
    global_process_set.mpi_comm = comm if isinstance(comm, MPI.Comm) else None


@contextlib.contextmanager
def _notice_if_slow(seconds: float) -> Iterator[None]:
    message = (
        f"process {os.getpid()} on {socket.gethostname()} has been in hvd.init() for "
        f"{seconds:g} s. Every rank must call it, and the hosts must be able to reach each other."
    )
    if math.isfinite(seconds):
        library.engine().hvdtf_announce_after(seconds, message.encode())
    try:
        yield
    finally:
        library.engine().hvdtf_announce_after(0, None)


def _communicator(MPI: Any, comm: Any) -> Any:
    world = MPI.COMM_WORLD
    if isinstance(comm, MPI.Intracomm) and comm != MPI.COMM_NULL:
        return comm.Dup()
    if comm is not None and not isinstance(comm, list):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}.")
    if not comm:
        return world.Dup()
    if len(set(comm)) != len(comm) or not set(comm) <= set(range(world.size)):
        raise ValueError(f"comm must hold distinct ranks from 0 to {world.size - 1}, not {comm}.")
    if world.rank not in comm:
        raise ValueError(f"This process is rank {world.rank}, which is not in comm={comm}.")
    return world.Create_group(world.group.Incl(comm))


def _start(MPI: Any, limits: settings.StallLimits) -> None:
    global _topology
    engine = library.engine()
    comm, watch_comm = _comms
    for each in _comms:
        each.Set_errhandler(MPI.ERRORS_RETURN)
    host_comm = comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank)
    found = topology.discover(comm, host_comm)
    if comm.size == MPI.COMM_WORLD.size:
        mpi.unlink_library_segments()
    # Launchers do not always pass the environment on to other hosts, so rank 0's settings count.
    limits = settings.StallLimits(*mpi.gather(comm, limits)[0])
    segment_bytes = engine.hvdtf_segment_bytes(found.local_size, max(found.host_sizes))
    with segment.shared(host_comm, segment_bytes) as descriptor:
        leaders = mpi.gather(comm, comm.rank if descriptor is None else found.leaders[comm.rank])
        config = library.Config(
            data_comm=MPI._handleof(comm),
            watch_comm=MPI._handleof(watch_comm),
            rank=found.rank,
            size=found.size,
            leaders=(ctypes.c_int32 * found.size)(*leaders),
            hostnames=(ctypes.c_char_p * found.size)(*map(os.fsencode, found.hostnames)),
            local_rank=found.local_rank,
            local_size=found.local_size,
            largest_host=max(found.host_sizes),
            segment_fd=-1 if descriptor is None else descriptor,
            report_seconds=limits.report,
            hopeless_seconds=limits.hopeless,
            limit_seconds=limits.limit,
            launcher_pid=mpi.open_mpi_daemon() if len(found.host_sizes) > 1 else 0,
            cuda_library=os.fsencode(gpu.cuda_library()),
            nccl_library=os.fsencode(gpu.nccl_library()),
            pack_kernel=gpu.PACK_KERNEL.read_bytes(),
        )
        library.check(engine.hvdtf_start(config))
    host_comm.Barrier()
    host_comm.Free()
    _topology = found


def shutdown() -> None:
    """Ends collectives, for the peers too. It runs by itself at exit, and ``init`` may follow."""
    global _topology
    if _topology is not None:
        _topology = None
        library.engine().hvdtf_stop()


def is_initialized() -> bool:
    return _topology is not None


def current() -> topology.Topology:
    if _topology is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return _topology


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def local_rank() -> int:
    """This rank's number on its host."""
    return current().local_rank


def local_size() -> int:
    return current().local_size


def cross_rank() -> int:
    """This rank's number among those that have its local rank."""
    return current().cross_ranks.index(rank())


def cross_size() -> int:
    return len(current().cross_ranks)


def is_homogeneous() -> bool:
    """Whether all hosts run equally many ranks."""
    return len(set(current().host_sizes)) == 1


def check_root(root_rank: int) -> None:
    if root_rank not in range(size()):
        raise ValueError(f"root_rank is {root_rank!r}, but the ranks are 0 to {size() - 1}.")
