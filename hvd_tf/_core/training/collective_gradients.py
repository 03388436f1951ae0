"""The gradient of each collective, for any framework.

Each gradient is a collective itself, so every rank must compute it. Allreduce and alltoall give the
gradient of the sum of all ranks' losses. Broadcast and allgather give that of their mean, and
reducescatter n times that of their sum, as in Horovod, to whose factors existing scripts are tuned.

In every rule, ``grads`` are the gradients of the outputs and ``inputs`` the forward call's inputs.
"""

import abc
from typing import Any, List, Sequence

from hvd_tf._core.reductions import Adasum, Average, Product, Sum

Tensors = Sequence[Any]


class Backward(abc.ABC):
    """What a framework supplies for the backward pass of one call, on that call's process set."""

    @abc.abstractmethod
    def allreduce(self, tensors: Tensors, op: int, as_forward: bool = False) -> List[Any]:
        """``as_forward`` applies the scale factors and the compression of the forward call."""

    @abc.abstractmethod
    def allgather(self, tensors: Tensors) -> List[Any]: ...

    @abc.abstractmethod
    def alltoall(self, tensor: Any, splits: Any) -> Any:
        """The rows received."""

    @abc.abstractmethod
    def size(self) -> Any:
        """The number of members, as a value that can be multiplied by a Python float."""

    @abc.abstractmethod
    def scaled(self, tensor: Any, factor: Any) -> Any:
        """The product, in the tensor's dtype."""

    @abc.abstractmethod
    def equal(self, tensor: Any, other: Any) -> Any:
        """Ones and zeros, in the tensor's dtype. ``other`` is a tensor or a Python number."""

    @abc.abstractmethod
    def masked(self, tensor: Any, mask: Any) -> Any:
        """Zero wherever ``mask``, a tensor or a Python bool, is zero, even in place of a NaN."""

    @abc.abstractmethod
    def conj(self, tensor: Any) -> Any: ...

    @abc.abstractmethod
    def rows(self, tensor: Any, first: Any, like: Any) -> Any:
        """As many rows as ``like`` has, from row ``first`` on."""

    @abc.abstractmethod
    def padded(self, tensor: Any, like: Any) -> Any:
        """With rows of zeros appended, up to as many as ``like`` has."""


def needs_input_values(op: int) -> bool:
    """Whether the gradient of this allreduce reads more of its inputs than their shapes."""
    return op not in (Sum, Average, Adasum)


def allreduce(
    backward: Backward, grads: Tensors, inputs: Tensors, op: int, prescale: float
) -> List[Any]:
    if not needs_input_values(op):
        return backward.allreduce(grads, op, as_forward=True)
    totals = backward.allreduce(grads, Sum, as_forward=True)
    inputs = [backward.scaled(x, prescale) for x in inputs]
    if op == Product:
        slopes = _products_of_others(backward, inputs)
    else:
        slopes = _shares_of_extreme(backward, inputs, op)
    return [total * slope for total, slope in zip(totals, slopes)]


def _shares_of_extreme(backward: Backward, inputs: Tensors, op: int) -> List[Any]:
    """One where this rank holds the minimum or maximum. Ranks that tie share it equally."""
    holds = list(map(backward.equal, inputs, backward.allreduce(inputs, op)))
    return [mine / holders for mine, holders in zip(holds, backward.allreduce(holds, Sum))]


def _products_of_others(backward: Backward, inputs: Tensors) -> List[Any]:
    """The product of the other ranks' inputs. Zeros are counted apart, never divided by."""
    zeros = [backward.equal(x, 0) for x in inputs]
    nonzero = [x + zero for x, zero in zip(inputs, zeros)]
    products, zero_counts = backward.allreduce(nonzero, Product), backward.allreduce(zeros, Sum)
    return [
        backward.conj(backward.masked(product / mine, backward.equal(count, zero)))
        for mine, zero, product, count in zip(nonzero, zeros, products, zero_counts)
    ]


def broadcast(backward: Backward, grads: Tensors, is_root: Any) -> List[Any]:
    return [backward.masked(mean, is_root) for mean in backward.allreduce(grads, Average)]


def allgather(backward: Backward, grads: Tensors, inputs: Tensors, first_rows: Any) -> List[Any]:
    """``first_rows`` says where this rank's rows start in each output."""
    return list(map(backward.rows, backward.allreduce(grads, Average), first_rows, inputs))


def alltoall(backward: Backward, grads: Tensors, inputs: Tensors, received: Any) -> List[Any]:
    """``received`` counts the rows from each member. Rows that were not sent get zeros."""
    return [backward.padded(backward.alltoall(g, received), x) for g, x in zip(grads, inputs)]


def reducescatter(backward: Backward, grads: Tensors, op: int, scale: float) -> List[Any]:
    """``scale`` is the product of the forward call's two scale factors."""
    factor = backward.size() * scale if op == Sum else scale
    return backward.allgather([backward.scaled(grad, factor) for grad in grads])
