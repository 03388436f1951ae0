"""Letting the ranks that have more data go on alone."""

import ctypes
from typing import Callable, List

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch.ops.operation import Operation

# For the layers above, to end the collectives that they started on their own account.
before_joining: List[Callable[[], None]] = []


def join(device: int = -1) -> int:
    """Says that this rank has no more data, and waits until all have. Returns the last to join.

    Meanwhile it adds nothing to the others' allreduces. An average still divides by all ranks.

    Args:
        device: Changes nothing, since a rank that has joined needs no memory.

    Raises:
        HorovodInternalError: A rank has left.

    Example:
        >>> for batch in my_batches:
        ...     train_on(batch)
        >>> hvd.broadcast_parameters(model.state_dict(), root_rank=hvd.join())
    """
    for prepare in before_joining:
        prepare()
    last = (ctypes.c_int32 * 1)()
    Operation(
        library.JOIN, [], None, global_process_set, answer=last, inline_progress=True
    ).result()
    return last[0]
