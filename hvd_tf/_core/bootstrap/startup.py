"""Starting and stopping the job."""

import contextlib
import ctypes
import math
import os
import socket
from typing import Any, Iterator, List

from hvd_tf._core import gpu, job, settings, tested_versions, timeline
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import (
    compat,
    driver_link,
    elastic,
    exiting,
    membership,
    mpi,
    mpi_communicator,
    progress,
    registry,
    subprocesses,
    torchrun,
)
from hvd_tf._core.bootstrap.communicator import Communicator
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.restarts import handover

# The engine's communicators. It uses them until it is closed, which is after shutdown.
_comms: List[Communicator] = []
_process_sets: Any = None  # as given to the last init


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Connects the ranks. Every rank must call it; without a launcher, the job has one rank.

    The launcher may be hvdrun, mpirun, srun or torchrun.

    Args:
        comm: Limits the job to an mpi4py communicator, or to a list of world ranks in that order.
        process_sets: A list of ``ProcessSet`` objects to register, or "dynamic" to allow
            ``add_process_set``.

    Raises:
        ValueError: An argument or an environment variable is invalid, or the ranks' sets differ.
            After refused sets, the job runs with the global one, and ``init`` may be called again.
        RuntimeError: There is no usable MPI library, a launcher started several processes that
            MPI did not connect, or this process is a subprocess of a rank.

    Example:
        >>> hvd.init()
        >>> print(hvd.rank(), hvd.size())
    """
    global _process_sets
    sets, is_dynamic = registry.parse(process_sets)
    if job.is_initialized() and not registry.has_refused_sets():
        return registry.adopt(sets, is_dynamic)
    shutdown()  # of a job whose sets were refused, since this call may also have another comm
    _process_sets = process_sets
    limits = settings.stall_limits()
    settings.stop_seconds()  # refuses a bad value now, not when the job is stopping
    while True:
        try:
            with _notice_if_slow(limits.report):
                (_join_elastic_job if driver_link.exists() else _join_mpi_job)(comm, limits)
                return _finish_start(sets, is_dynamic)
        except (HorovodInternalError, library.EngineError) as error:  # a rank has died meanwhile
            if not driver_link.exists():
                raise
            progress.note_error(error)
            library.engine().hvdtf_fail(str(error).encode())  # it may have started after the notice
            shutdown()


def restart() -> None:
    """Joins the next membership of an elastic job."""
    shutdown()
    init(process_sets=_process_sets)


def _join_mpi_job(comm: Any, limits: settings.StallLimits) -> None:
    torchrun.start_if_stated()
    MPI = mpi.start()
    exiting.install(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, shutdown, close)
    close()
    _start(mpi_communicator.of_job(comm), limits)
    if job.size() == MPI.COMM_WORLD.size:
        compat.unlink_library_segments()
    global_process_set.mpi_comm = comm if isinstance(comm, MPI.Comm) else None


def _join_elastic_job(comm: Any, limits: settings.StallLimits) -> None:
    if comm is not None and comm != []:
        raise ValueError(f"An elastic job has no MPI, so init takes no comm, but got {comm!r}.")
    elastic.find_ucx()  # before the others stop training for this worker's sake
    exiting.install_elastic(shutdown)
    place = progress.await_place()
    close()
    everyone = elastic.ElasticCommunicator(place, range(len(place["hosts"])), 0)
    addresses = elastic.open_carrier(place, everyone)
    _start(
        everyone,
        limits,
        ucx_addresses=(ctypes.c_char_p * everyone.size)(*addresses),
        ucx_address_bytes=(ctypes.c_size_t * everyone.size)(*map(len, addresses)),
    )
    for name in "rank", "size", "local_rank", "local_size", "cross_rank", "cross_size":
        os.environ[f"HOROVOD_{name.upper()}"] = str(getattr(job, name)())
    subprocesses.claim_place()


def _finish_start(sets: List[Any], is_dynamic: bool) -> None:
    try:
        timeline.prepare(_comms[0])
    except ValueError:  # raised on every rank alike
        shutdown()
        raise
    tested_versions.warn_on_rank_0()
    registry.start(_comms[0], sets, is_dynamic)
    if driver_link.exists():
        progress.note_start()
        handover.receive(progress.offers())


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


def _start(comm: Communicator, limits: settings.StallLimits, **fields: Any) -> None:
    _comms[:] = comm, comm.duplicate()
    # Launchers do not always pass the environment on to other hosts, so rank 0's settings count.
    limits = settings.StallLimits(*comm.gather(limits)[0])
    with membership.as_member(comm, 0, range(comm.size)) as (found, everyone):
        config = library.Config(
            everyone=everyone,
            watch_comm=_comms[1].handle,
            local_rank=found.slot,
            local_size=found.local_size,
            report_seconds=limits.report,
            deadlock_seconds=limits.deadlock,
            limit_seconds=limits.limit,
            launcher_pid=(len(found.host_sizes) > 1 and compat.open_mpi_daemon()) or 0,
            cuda_library=os.fsencode(gpu.cuda_library()),
            nccl_library=os.fsencode(gpu.nccl_library()),
            pack_kernel=gpu.PACK_KERNEL.read_bytes(),
            **fields,
        )
        library.check(library.engine().hvdtf_start(config))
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
        _comms.pop().free()
