"""Waiting for the other ranks."""

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._torch import compat
from hvd_tf._torch.ops.operation import Operation


@compat.eager
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every member has called it.

    Args:
        process_set: The ranks that take part.

    Raises:
        ValueError: This rank is not a member.
        HorovodInternalError: A rank has left.

    Example:
        >>> if hvd.rank() == 0:
        ...     prepare_data()
        >>> hvd.barrier()
    """
    Operation(library.BARRIER, [], "<barrier>", process_set, inline_progress=True).result()
