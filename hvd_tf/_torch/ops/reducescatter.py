"""Combining every rank's tensor, and giving each rank a share of the rows."""

from typing import Any, Iterable, List, Optional, Sequence

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.process_sets import ProcessSet, global_process_set, id_of
from hvd_tf._core.reductions import NAMES, Average, Sum, choose
from hvd_tf._core.training import collective_gradients
from hvd_tf._torch import compat
from hvd_tf._torch.compression import Compression, prepare
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


class _Backward(autograd.Backward):
    def allgather(self, tensors: Tensors) -> List[Any]:
        return Operation(library.ALLGATHER, tensors, self.how.name, self.how.process_set).result()


def start(tensors: Tensors, how: Reduction, **options: Any) -> Operation:
    # Horovod raises this class for these two mistakes, not ValueError.
    if how.op not in (Sum, Average):
        raise HorovodInternalError(f"reducescatter takes Sum or Average, not {NAMES[how.op]}.")
    if any(getattr(x, "ndim", 1) == 0 for x in tensors):
        raise HorovodInternalError("reducescatter: a scalar has no rows to share out.")
    id_of(how.process_set)
    if how.process_set.included():  # otherwise the engine refuses the call
        rank, size = how.process_set.rank(), how.process_set.size()
        options["output_rows"] = lambda rows: rows // size + (rank < rows % size)
    return how.start(library.REDUCESCATTER, tensors, **options)


@compat.eager
def reducescatter(
    tensor: torch.Tensor,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Returns this member's block of rows of the sum or mean. Differentiable.

    The rows that are left over go to the first members, one each.

    Args:
        tensor: A dense tensor, on the CPU or a CUDA GPU.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        compression: ``Compression.fp16`` sends floats in half precision.
        op: ``Average`` or ``Sum``.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the inputs.
        postscale_factor: Multiplies the result.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on shape, dtype or options, or one has left.

    Example:
        >>> my_rows = hvd.reducescatter(table, op=hvd.Sum)
    """
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


@compat.eager
def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> List[torch.Tensor]:
    """Returns the ``reducescatter`` of each tensor, from one request. Differentiable.

    Args:
        tensors: Dense tensors, all on the CPU or all on a CUDA GPU. Dtypes may be mixed.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        compression: ``Compression.fp16`` sends floats in half precision.
        op: ``Average`` or ``Sum``.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the inputs.
        postscale_factor: Multiplies the result.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on shapes, dtypes or options, or one has left.

    Example:
        >>> my_keys, my_values = hvd.grouped_reducescatter([keys, values])
    """
    sent, wire, restore = prepare(compression, list(tensors))
    how = Reduction(name, choose(op), process_set, prescale_factor, postscale_factor, wire)

    def backward(first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        scale = prescale_factor * postscale_factor
        return collective_gradients.reducescatter(_Backward(how), grads, how.op, scale)

    return restore(autograd.run(lambda xs: start(xs, how, inline_progress=True), backward, sent))


@compat.eager
def reducescatter_async(
    tensor: torch.Tensor,
    name: Optional[str] = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a ``reducescatter``, and returns a handle for ``poll`` and ``synchronize``.

    The arguments and errors are those of ``reducescatter``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.reducescatter_async(table)
        >>> my_rows = hvd.synchronize(handle)
    """
    how = Reduction(name, choose(op), process_set, prescale_factor, postscale_factor)
    return start([tensor], how).then(only).handle()


@compat.eager
def grouped_reducescatter_async(
    tensors: Iterable[torch.Tensor],
    name: Optional[str] = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a ``grouped_reducescatter``, and returns a handle whose result is a tuple.

    The arguments and errors are those of ``grouped_reducescatter``. ``synchronize`` raises the
    errors that involve other ranks.

    Example:
        >>> handle = hvd.grouped_reducescatter_async([keys, values])
        >>> my_keys, my_values = hvd.synchronize(handle)
    """
    how = Reduction(name, choose(op), process_set, prescale_factor, postscale_factor)
    return start(list(tensors), how).then(tuple).handle()
