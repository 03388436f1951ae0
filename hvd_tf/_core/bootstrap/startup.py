"""Starting and stopping the job."""

import contextlib
import math
import os
import socket
from typing import Any, Iterator, List

from hvd_tf._core import gpu, job, settings, timeline
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import compat, exiting, membership, mpi, registry, torchrun
from hvd_tf._core.process_sets import global_process_set

# The engine's communicators. It uses them until it is closed, which is after shutdown.
_comms: List[Any] = []


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Connects the ranks. Every rank must call it; without a launcher, the job has one rank.

    The launcher may be hvdrun, mpirun, srun or torchrun.

    Args:
        comm: Limits the job to an mpi4py communicator, or to a list of world ranks in that order.
        process_sets: A list of ``ProcessSet`` objects to register, or "dynamic" to allow
            ``add_process_set``.

    Raises:
        ValueError: An argument or an environment variable is invalid, or the ranks' sets differ.
        RuntimeError: There is no usable MPI library, or a launcher started several processes that
            MPI did not connect.

    Example:
        >>> hvd.init()
        >>> print(hvd.rank(), hvd.size())
    """
    sets, is_dynamic = registry.parse(process_sets)
    if job.is_initialized():
        return registry.adopt(sets, is_dynamic)
    limits = settings.stall_limits()
    settings.stop_seconds()  # refuses a bad value now, not when the job is stopping
    with _notice_if_slow(limits.report):
        torchrun.start_if_stated()
        MPI = mpi.start()
        exiting.install(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, shutdown, close)
        close()
        _comms.append(_communicator(MPI, comm))
        _comms.append(_comms[0].Dup())
        _start(MPI, limits)
        global_process_set.mpi_comm = comm if isinstance(comm, MPI.Comm) else None
        try:
            timeline.prepare(_comms[0])
            registry.start(_comms[0], sets, is_dynamic)
        except (ValueError, NotImplementedError):  # raised on every rank alike
            shutdown()
            raise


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
    return compat.create_group(MPI, world, comm)


def _start(MPI: Any, limits: settings.StallLimits) -> None:
    comm, watch_comm = _comms
    watch_comm.Set_errhandler(MPI.ERRORS_RETURN)
    # Launchers do not always pass the environment on to other hosts, so rank 0's settings count.
    limits = settings.StallLimits(*mpi.gather(comm, limits)[0])
    with membership.as_member(comm, 0, range(comm.size)) as (found, everyone):
        config = library.Config(
            everyone=everyone,
            watch_comm=MPI._handleof(watch_comm),
            local_rank=found.local_rank,
            local_size=found.local_size,
            report_seconds=limits.report,
            deadlock_seconds=limits.deadlock,
            limit_seconds=limits.limit,
            launcher_pid=(len(found.host_sizes) > 1 and compat.open_mpi_daemon()) or 0,
            cuda_library=os.fsencode(gpu.cuda_library()),
            nccl_library=os.fsencode(gpu.nccl_library()),
            pack_kernel=gpu.PACK_KERNEL.read_bytes(),
        )
        library.check(library.engine().hvdtf_start(config))
    if comm.size == MPI.COMM_WORLD.size:
        compat.unlink_library_segments()
    job.set_topology(found)


def shutdown() -> None:
    """Ends collectives, for the peers too. It runs by itself at exit, and ``init`` may follow.

    Example:
        >>> hvd.shutdown()
    """
    if job.is_initialized():
        job.set_topology(None)
        registry.forget_all()
        library.engine().hvdtf_stop()


def close() -> None:
    """Follows ``shutdown``, and waits until every rank has called it."""
    library.check(library.engine().hvdtf_close())
    registry.free_communicators()
    while _comms:
        _comms.pop().Free()
