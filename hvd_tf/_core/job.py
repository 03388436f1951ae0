"""This rank's place in the job."""

from typing import Optional

from hvd_tf._core import topology

_topology: Optional[topology.Topology] = None


def set_topology(found: Optional[topology.Topology]) -> None:
    global _topology
    _topology = found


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
