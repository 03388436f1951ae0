"""The ranks that take part in a collective."""

import numbers
import sys
from typing import Any, Optional

from hvd_tf._core import job


class ProcessSet:
    """Some of the job's ranks. Pass it to ``init`` or ``add_process_set`` before using it.

    Args:
        ranks_or_comm: Ranks of the job, or an mpi4py communicator.

    Raises:
        ValueError: The argument is neither.

    Example:
        >>> even = hvd.ProcessSet([0, 2])
        >>> hvd.init(process_sets=[even])
        >>> if even.included():
        ...     total = hvd.allreduce(x, op=hvd.Sum, process_set=even)
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: Optional[int] = None
        self.ranks: Any = None
        self.mpi_comm: Any = None
        MPI = sys.modules.get("mpi4py.MPI")
        if MPI and isinstance(ranks_or_comm, MPI.Comm):
            self.mpi_comm = ranks_or_comm
            return
        ranks: Any = list(ranks_or_comm) if hasattr(ranks_or_comm, "__iter__") else [None]
        if not all(isinstance(rank, numbers.Integral) for rank in ranks):
            raise ValueError(
                f"A ProcessSet takes ranks or an mpi4py communicator, not {ranks_or_comm!r}."
            )
        self.ranks = sorted(map(int, ranks))

    def size(self) -> Optional[int]:
        """The number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> Optional[int]:
        """This rank's place among the members, or None if the set is not registered.

        Raises:
            ValueError: This rank is not a member.
        """
        if self.process_set_id is None or not self.ranks:
            return None
        if not self.included():
            raise ValueError(f"Rank {job.rank()} is not in {self}.")
        return self.ranks.index(job.rank())

    def included(self) -> Optional[bool]:
        """Whether this rank is a member. None for a communicator that ``init`` has not seen."""
        if self.ranks is None:
            return None
        if self is global_process_set:
            return bool(self.ranks)
        return job.rank() in self.ranks

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    __repr__ = __str__


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def id_of(process_set: Any) -> int:
    if not isinstance(process_set, ProcessSet):
        raise ValueError(f"process_set must be a ProcessSet, not {process_set!r}.")
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered. Pass it to init or add_process_set.")
    return process_set.process_set_id


def has_peers(process_set: Any) -> bool:
    """Whether this rank has anyone to exchange gradients with, or may have after a reset."""
    is_elastic = job.current().is_elastic
    if id_of(process_set) == 0 and is_elastic:
        return True
    return len(process_set.ranks) > 1 and process_set.included()
