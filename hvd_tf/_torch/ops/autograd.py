"""Makes a blocking collective differentiable."""

from typing import Any, Callable, List, Sequence

import torch

from hvd_tf._core.training import collective_gradients
from hvd_tf._torch import compat
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction

Tensors = Sequence[torch.Tensor]
Start = Callable[[Tensors], Operation]
# Takes where this rank's rows start in each output, the inputs, and the outputs' gradients.
Rule = Callable[[Sequence[int], Tensors, Tensors], Tensors]


class Backward(collective_gradients.Backward):
    """The arithmetic for the core's rules. A collective's file adds the call its rule makes."""

    def __init__(self, forward: Reduction) -> None:
        self.how = forward._replace(name=forward.name and f"{forward.name}/gradient")

    def allreduce(self, tensors: Tensors, op: int, as_forward: bool = False) -> List[Any]:
        raise NotImplementedError

    def allgather(self, tensors: Tensors) -> List[Any]:
        raise NotImplementedError

    def alltoall(self, tensor: Any, splits: Any) -> Any:
        raise NotImplementedError

    def size(self) -> Any:
        return self.how.process_set.size()

    def scaled(self, tensor: Any, factor: Any) -> Any:
        return tensor * factor

    def equal(self, tensor: Any, other: Any) -> Any:
        return (tensor == other).to(tensor.dtype)

    def masked(self, tensor: Any, mask: Any) -> Any:
        return torch.where(torch.as_tensor(mask, device=tensor.device) != 0, tensor, 0)

    def conj(self, tensor: Any) -> Any:
        return tensor.conj()

    def rows(self, tensor: Any, first: Any, like: Any) -> Any:
        return tensor.narrow(0, first, len(like))

    def padded(self, tensor: Any, like: Any) -> Any:
        return torch.cat([tensor, tensor.new_zeros(len(like) - len(tensor), *tensor.shape[1:])])


def run(start: Start, backward: Rule, tensors: Tensors, keeps_inputs: bool = False) -> List[Any]:
    """Unless it keeps the inputs, ``backward`` gets meta tensors of their shapes."""
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
        return list(_Collective.apply(start, backward, keeps_inputs, *tensors))
    return start(tensors).result()


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Start, backward: Rule, keeps_inputs: bool, *tensors: Any) -> Any:
        operation = start(tensors)
        outputs = operation.result()
        ctx.differentiate, ctx.first_rows = backward, operation.first_rows
        # Every float takes part in backward, since requires_grad may differ between ranks.
        ctx.members = [i for i, x in enumerate(tensors) if x.is_floating_point() or x.is_complex()]
        # Not save_for_backward, whose tensors are gone after the backward pass of a first output.
        ctx.inputs = [
            x.detach().clone() if keeps_inputs else torch.empty_like(x, device="meta")
            for x in tensors
        ]
        return tuple(outputs)

    @staticmethod
    @compat.eager
    def backward(ctx: Any, *grads: Any) -> Any:
        first_rows, inputs, wanted = (
            [each[i] for i in ctx.members] for each in (ctx.first_rows, ctx.inputs, grads)
        )
        by_input = dict(zip(ctx.members, ctx.differentiate(first_rows, inputs, wanted)))
        return (None, None, None, *map(by_input.get, range(len(grads))))
