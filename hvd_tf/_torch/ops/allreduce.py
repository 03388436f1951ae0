"""Combining every rank's tensor, element by element."""

from typing import Any, Callable, Iterable, List, Optional, Sequence, Tuple

import torch

from hvd_tf._core import reductions
from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._core.training import collective_gradients
from hvd_tf._torch import compat
from hvd_tf._torch.compression import Compression, prepare
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


class Backward(autograd.Backward):
    """For the collectives whose gradient is an allreduce."""

    def allreduce(self, tensors: Tensors, op: int, as_forward: bool = False) -> List[Any]:
        how = self.how if as_forward else Reduction(self.how.name, op, self.how.process_set)
        return run(tensors, how._replace(op=op))


def start(tensors: Tensors, how: Reduction, **options: Any) -> Operation:
    return how.start(library.ALLREDUCE, tensors, **options)


def run(tensors: Tensors, how: Reduction) -> List[Any]:
    """Blocks, and takes part in autograd."""

    def backward(first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        inputs = [x.detach() for x in inputs]
        return collective_gradients.allreduce(Backward(how), grads, inputs, how.op, how.prescale)

    keeps_inputs = collective_gradients.needs_input_values(how.op)
    return autograd.run(
        lambda xs: start(xs, how, inline_progress=True), backward, tensors, keeps_inputs
    )


def start_sparse(tensor: torch.Tensor, how: Reduction) -> Operation:
    if not getattr(tensor, "is_sparse", False):
        raise ValueError(f"Expected a sparse COO tensor, not {tensor!r:.200}.")
    if how.op not in (reductions.Sum, reductions.Average):
        raise ValueError(f"Sparse tensors take Sum or Average, not {reductions.NAMES[how.op]}.")

    def rebuild(parts: List[torch.Tensor]) -> torch.Tensor:
        indices, values = parts
        values = values / how.process_set.size() if how.op == reductions.Average else values
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)

    parts = [tensor._indices().t(), tensor._values()]
    labels = [f"op {reductions.NAMES[how.op]}", f"shape {list(tensor.shape)}"]
    return Operation(library.ALLGATHER, parts, how.name, how.process_set, labels=labels).then(
        rebuild
    )


@compat.eager
def allreduce(
    tensor: torch.Tensor,
    average: Optional[bool] = None,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns ``postscale_factor * op(prescale_factor * tensor)`` over the ranks. Differentiable.

    Args:
        tensor: A dense tensor, on the CPU or a CUDA GPU.
        average: The deprecated form of ``op``: True for ``Average``, False for ``Sum``.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        compression: ``Compression.fp16`` sends floats in half precision.
        op: ``Average`` (the default), ``Sum``, ``Min``, ``Max``, ``Product`` or ``Adasum``.
        prescale_factor: Multiplies the inputs.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on shape, dtype or options, or one has left.

    Example:
        >>> mean_loss = hvd.allreduce(loss.detach(), name="loss")
    """
    op = reductions.choose(op, average)
    sent, wire, restore = prepare(compression, [tensor])
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor, wire)
    return restore(run(sent, how))[0]


@compat.eager
def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: Optional[bool] = None,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> List[torch.Tensor]:
    """Returns the ``allreduce`` of each tensor, from one request. Differentiable.

    Args:
        tensors: Dense tensors, all on the CPU or all on a CUDA GPU. Dtypes may be mixed.
        average: The deprecated form of ``op``: True for ``Average``, False for ``Sum``.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        compression: ``Compression.fp16`` sends floats in half precision.
        op: ``Average`` (the default), ``Sum``, ``Min``, ``Max``, ``Product`` or ``Adasum``.
        prescale_factor: Multiplies the inputs.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on shapes, dtypes or options, or one has left.

    Example:
        >>> hits, seen = hvd.grouped_allreduce([hits, seen], op=hvd.Sum)
    """
    op = reductions.choose(op, average)
    sent, wire, restore = prepare(compression, list(tensors))
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor, wire)
    return restore(run(sent, how))


@compat.eager
def allreduce_(
    tensor: torch.Tensor,
    average: Optional[bool] = None,
    name: Optional[str] = None,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Overwrites the tensor with its ``allreduce``, and returns it.

    The arguments and errors are those of ``allreduce``.

    Example:
        >>> hvd.allreduce_(counts, op=hvd.Sum)
    """
    op = reductions.choose(op, average)
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor)
    return start([tensor], how, in_place=True, inline_progress=True).result()[0]


@compat.eager
def grouped_allreduce_(
    tensors: Iterable[torch.Tensor],
    average: Optional[bool] = None,
    name: Optional[str] = None,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tuple[torch.Tensor, ...]:
    """Overwrites each tensor with its ``allreduce``, and returns them.

    The arguments and errors are those of ``grouped_allreduce``.

    Example:
        >>> hvd.grouped_allreduce_([hits, seen], op=hvd.Sum)
    """
    op = reductions.choose(op, average)
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor)
    return tuple(start(list(tensors), how, in_place=True, inline_progress=True).result())


@compat.eager
def allreduce_async(
    tensor: torch.Tensor,
    average: Optional[bool] = None,
    name: Optional[str] = None,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an ``allreduce``, and returns a handle for ``poll`` and ``synchronize``.

    The arguments and errors are those of ``allreduce``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.allreduce_async(loss)
        >>> mean_loss = hvd.synchronize(handle)
    """
    op = reductions.choose(op, average)
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor)
    return start([tensor], how).then(only).handle()


@compat.eager
def grouped_allreduce_async(
    tensors: Iterable[torch.Tensor],
    average: Optional[bool] = None,
    name: Optional[str] = None,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a ``grouped_allreduce``, and returns a handle whose result is a tuple.

    The arguments and errors are those of ``grouped_allreduce``. ``synchronize`` raises the errors
    that involve other ranks.

    Example:
        >>> handle = hvd.grouped_allreduce_async([hits, seen], op=hvd.Sum)
        >>> hits, seen = hvd.synchronize(handle)
    """
    op = reductions.choose(op, average)
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor)
    return start(list(tensors), how).then(tuple).handle()


@compat.eager
def allreduce_async_(
    tensor: torch.Tensor,
    average: Optional[bool] = None,
    name: Optional[str] = None,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an ``allreduce_``, and returns a handle. Leave the tensor alone until it is over.

    The arguments and errors are those of ``allreduce``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.allreduce_async_(counts, op=hvd.Sum)
        >>> hvd.synchronize(handle)
    """
    op = reductions.choose(op, average)
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor)
    return start([tensor], how, in_place=True).then(only).handle()


@compat.eager
def grouped_allreduce_async_(
    tensors: Iterable[torch.Tensor],
    average: Optional[bool] = None,
    name: Optional[str] = None,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a ``grouped_allreduce_``, and returns a handle whose result is a tuple.

    The arguments and errors are those of ``grouped_allreduce``. ``synchronize`` raises the errors
    that involve other ranks.

    Example:
        >>> handle = hvd.grouped_allreduce_async_([hits, seen], op=hvd.Sum)
        >>> hvd.synchronize(handle)
    """
    op = reductions.choose(op, average)
    how = Reduction(name, op, process_set, prescale_factor, postscale_factor)
    return start(list(tensors), how, in_place=True).then(tuple).handle()


@compat.eager
def sparse_allreduce_async(
    tensor: torch.Tensor, name: Optional[str], op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Starts to gather the entries of a sparse tensor. Returns a function that waits for them.

    Args:
        tensor: A sparse COO tensor. The result is one too, and is not coalesced.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        op: ``Average`` or ``Sum``.
        process_set: The ranks that take part.

    Raises:
        ValueError: The tensor is dense, or the op is another.
        HorovodInternalError: When waiting, if the ranks disagree on shape or op, or one has left.

    Example:
        >>> wait = hvd.sparse_allreduce_async(table.weight.grad, "table", hvd.Average)
        >>> table.weight.grad = wait()
    """
    return start_sparse(tensor, Reduction(name, reductions.choose(op), process_set)).result
