"""This rank's place in the job."""

from typing import Optional

from hvd_tf._core import topology

_topology: Optional[topology.Topology] = None


def set_topology(found: Optional[topology.Topology]) -> None:
    global _topology
    _topology = found


def is_initialized() -> bool:
    """Whether ``init`` has been called, with no ``shutdown`` since.

    Example:
        >>> if not hvd.is_initialized():
        ...     hvd.init()
    """
    return _topology is not None


def current() -> topology.Topology:
    if _topology is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return _topology


def rank() -> int:
    """This process's number in the job, from 0 to ``size() - 1``.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> if hvd.rank() == 0:
        ...     save_checkpoint()
    """
    return current().rank


def size() -> int:
    """The number of processes in the job.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> shard = dataset.shard(hvd.size(), hvd.rank())
    """
    return current().size


def local_rank() -> int:
    """This process's number among those on its host.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> torch.cuda.set_device(hvd.local_rank())
    """
    return current().slot


def local_size() -> int:
    """The number of the job's processes on this host.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> threads = os.cpu_count() // hvd.local_size()
    """
    return current().local_size


def cross_rank() -> int:
    """This process's number among those that have its local rank.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> host_number = hvd.cross_rank()  # if all hosts run equally many ranks
    """
    return current().cross_ranks.index(rank())


def cross_size() -> int:
    """The number of hosts that have a process with this one's local rank.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> hosts = hvd.cross_size()  # if all hosts run equally many ranks
    """
    return len(current().cross_ranks)


def is_homogeneous() -> bool:
    """Whether all hosts run equally many ranks.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> assert hvd.is_homogeneous()
    """
    return len(set(current().host_sizes)) == 1


def check_root(root_rank: int) -> None:
    if root_rank not in range(size()):
        raise ValueError(f"root_rank is {root_rank!r}, but the ranks are 0 to {size() - 1}.")
