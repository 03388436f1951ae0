"""The ranks of a job that MPI has connected."""

import time
from typing import Any, List, Sequence

import numpy as np

from hvd_tf._core.bootstrap import compat, mpi
from hvd_tf._core.bootstrap.communicator import Communicator

_ROUND_TRIPS = 20
_TAG = 1001  # not one of the engine's, whose communicator this is


class MpiCommunicator(Communicator):
    def __init__(self, comm: Any) -> None:
        MPI = mpi.start()
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.comm, self.rank, self.size, self.handle = (
            comm,
            comm.rank,
            comm.size,
            MPI._handleof(comm),
        )

    def gather(self, value: Any) -> List[Any]:
        return mpi.gather(self.comm, value)

    def barrier(self) -> None:
        self.comm.Barrier()

    def duplicate(self) -> Communicator:
        return MpiCommunicator(self.comm.Dup())

    def on_this_host(self) -> Communicator:
        return MpiCommunicator(self.comm.Split_type(mpi.start().COMM_TYPE_SHARED, self.rank))

    def among(self, ranks: Sequence[int], set_id: int) -> Communicator:
        return MpiCommunicator(compat.create_group(mpi.start(), self.comm, ranks))

    def common_zero(self) -> int:
        """As told by the quickest of some round trips."""
        zero, elapsed, samples = time.monotonic_ns(), np.zeros(1, np.int64), []
        for rank in range(1, self.size):
            for _ in range(_ROUND_TRIPS):
                if self.rank == 0:
                    self.comm.Recv(elapsed, rank, _TAG)
                    elapsed[0] = time.monotonic_ns() - zero
                    self.comm.Send(elapsed, rank, _TAG)
                elif self.rank == rank:
                    asked = time.monotonic_ns()
                    self.comm.Send(elapsed, 0, _TAG)
                    self.comm.Recv(elapsed, 0, _TAG)
                    trip = time.monotonic_ns() - asked
                    samples.append((trip, asked + trip // 2 - int(elapsed[0])))
        return min(samples)[1] if samples else zero

    def free(self) -> None:
        self.comm.Free()


def of_job(comm: Any) -> MpiCommunicator:
    """``comm`` is the argument of ``init``."""
    MPI = mpi.start()
    world = MPI.COMM_WORLD
    if isinstance(comm, MPI.Intracomm) and comm != MPI.COMM_NULL:
        return MpiCommunicator(comm.Dup())
    if comm is not None and not isinstance(comm, list):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}.")
    if not comm:
        return MpiCommunicator(world.Dup())
    if len(set(comm)) != len(comm) or not set(comm) <= set(range(world.size)):
        raise ValueError(f"comm must hold distinct ranks from 0 to {world.size - 1}, not {comm}.")
    if world.rank not in comm:
        raise ValueError(f"This process is rank {world.rank}, which is not in comm={comm}.")
    return MpiCommunicator(compat.create_group(MPI, world, comm))
