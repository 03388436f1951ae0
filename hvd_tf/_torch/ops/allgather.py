"""Concatenating every rank's tensor."""

from typing import Any, Iterable, Optional, Sequence, Tuple

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._core.reductions import Average
from hvd_tf._core.training import collective_gradients
from hvd_tf._torch import compat
from hvd_tf._torch.ops import allreduce, autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


def start(tensors: Tensors, name: Optional[str], process_set: Any, **options: Any) -> Operation:
    return Operation(library.ALLGATHER, tensors, name, process_set, needs_everyone=True, **options)


@compat.eager
def allgather(
    tensor: torch.Tensor, name: Optional[str] = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Returns the ranks' tensors, joined along dimension 0 in rank order.

    Only that dimension may differ between ranks. The gradient is this rank's rows of the mean of
    all ranks' gradients.

    Args:
        tensor: A dense tensor, on the CPU or a CUDA GPU.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on dtype or the rows' shape, or one has left.

    Example:
        >>> all_predictions = hvd.allgather(predictions)
    """
    return grouped_allgather([tensor], name, process_set)[0]


@compat.eager
def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> Tuple[torch.Tensor, ...]:
    """Returns the ``allgather`` of each tensor, from one request. Differentiable.

    Args:
        tensors: Dense tensors, all on the CPU or all on a CUDA GPU. Dtypes may be mixed.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on dtypes or the rows' shapes, or one has left.

    Example:
        >>> scores, labels = hvd.grouped_allgather([scores, labels])
    """

    def backward(first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        ops = allreduce.Backward(Reduction(name, Average, process_set))
        return collective_gradients.allgather(ops, grads, inputs, first_rows)

    return tuple(
        autograd.run(
            lambda xs: start(xs, name, process_set, inline_progress=True), backward, list(tensors)
        )
    )


@compat.eager
def allgather_async(
    tensor: torch.Tensor, name: Optional[str] = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts an ``allgather``, and returns a handle for ``poll`` and ``synchronize``.

    The arguments and errors are those of ``allgather``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.allgather_async(predictions)
        >>> all_predictions = hvd.synchronize(handle)
    """
    return start([tensor], name, process_set).then(only).handle()


@compat.eager
def grouped_allgather_async(
    tensors: Iterable[torch.Tensor],
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a ``grouped_allgather``, and returns a handle whose result is a tuple.

    The arguments and errors are those of ``grouped_allgather``. ``synchronize`` raises the errors
    that involve other ranks.

    Example:
        >>> handle = hvd.grouped_allgather_async([scores, labels])
        >>> scores, labels = hvd.synchronize(handle)
    """
    return start(list(tensors), name, process_set).then(tuple).handle()
