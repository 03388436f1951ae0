"""Copying one rank's tensor to all."""

from typing import Any, Optional, Sequence

import torch

from hvd_tf._core import job
from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._core.reductions import Average
from hvd_tf._core.training import collective_gradients
from hvd_tf._torch import compat
from hvd_tf._torch.ops import allreduce, autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


def start(
    tensors: Tensors, root: int, name: Optional[str], process_set: Any, **options: Any
) -> Operation:
    return Operation(library.BROADCAST, tensors, name, process_set, root=root, **options)


@compat.eager
def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns a copy of the root's tensor.

    The gradient is the mean of all ranks' gradients on the root, and zeros elsewhere.

    Args:
        tensor: A dense tensor, on the CPU or a CUDA GPU.
        root_rank: The rank that sends. It is a rank of the job, also within a process set.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on shape, dtype or root, or one has left.

    Example:
        >>> epoch = hvd.broadcast(torch.tensor(epoch), root_rank=0).item()
    """

    def backward(first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        ops = allreduce.Backward(Reduction(name, Average, process_set))
        return collective_gradients.broadcast(ops, grads, job.rank() == root_rank)

    return autograd.run(
        lambda xs: start(xs, root_rank, name, process_set, inline_progress=True), backward, [tensor]
    )[0]


@compat.eager
def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Overwrites the tensor with the root's, and returns it.

    The arguments and errors are those of ``broadcast``.

    Example:
        >>> hvd.broadcast_(centroids, root_rank=0)
    """
    return start(
        [tensor], root_rank, name, process_set, in_place=True, inline_progress=True
    ).result()[0]


@compat.eager
def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a ``broadcast``, and returns a handle for ``poll`` and ``synchronize``.

    The arguments and errors are those of ``broadcast``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.broadcast_async(centroids, root_rank=0)
        >>> centroids = hvd.synchronize(handle)
    """
    return start([tensor], root_rank, name, process_set).then(only).handle()


@compat.eager
def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a ``broadcast_``, and returns a handle. Leave the tensor alone until it is over.

    The arguments and errors are those of ``broadcast``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.broadcast_async_(centroids, root_rank=0)
        >>> hvd.synchronize(handle)
    """
    return start([tensor], root_rank, name, process_set, in_place=True).then(only).handle()
