"""Makes a blocking collective differentiable."""

from typing import Any, Callable, List, Optional, Sequence

import torch

from hvd_tf._torch.ops.operation import Operation

Tensors = Sequence[torch.Tensor]
Start = Callable[[Tensors], Operation]
# Takes where this rank's rows start in each output, the inputs, and the outputs' gradients.
Backward = Callable[[Sequence[int], Tensors, Tensors], Tensors]


def gradient_name(name: Optional[str]) -> Optional[str]:
    return name and f"{name}/gradient"


def run(
    start: Start, backward: Backward, tensors: Tensors, keeps_inputs: bool = False
) -> List[Any]:
    """Unless it keeps the inputs, ``backward`` gets stand-ins that have only their shapes."""
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
        return list(_Collective.apply(start, backward, keeps_inputs, *tensors))
    return start(tensors).result()


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, start: Start, backward: Backward, keeps_inputs: bool, *tensors: Any
    ) -> Any:
        operation = start(tensors)
        outputs = operation.result()
        ctx.differentiate, ctx.first_rows = backward, operation.first_rows
        # Whatever requires_grad says, since it may differ between ranks.
        ctx.members = [i for i, x in enumerate(tensors) if x.is_floating_point() or x.is_complex()]
        ctx.save_for_backward(
            *(x if keeps_inputs else torch.empty_like(x, device="meta") for x in tensors)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        first_rows, inputs, wanted = (
            [each[i] for i in ctx.members] for each in (ctx.first_rows, ctx.saved_tensors, grads)
        )
        by_input = dict(zip(ctx.members, ctx.differentiate(first_rows, inputs, wanted)))
        return (None, None, None, *map(by_input.get, range(len(grads))))
