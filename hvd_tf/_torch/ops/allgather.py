"""Concatenating every rank's tensor. Only dimension 0 may differ between ranks."""

from typing import Any, Optional, Sequence, Tuple

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.reductions import Average
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


def start(
    tensors: Tensors, name: Optional[str], process_set: Any, inline_progress: bool = False
) -> Operation:
    return Operation(
        library.ALLGATHER,
        list(tensors),
        name,
        process_set,
        needs_everyone=True,
        inline_progress=inline_progress,
    )


def allgather(
    tensor: torch.Tensor, name: Optional[str] = None, process_set: Any = global_process_set
) -> torch.Tensor:
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Tensors, name: Optional[str] = None, process_set: Any = global_process_set
) -> Tuple[torch.Tensor, ...]:
    def backward(first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        means = Reduction(autograd.gradient_name(name), Average, 1, 1, process_set).run(grads)
        return [mean.narrow(0, first, len(x)) for mean, first, x in zip(means, first_rows, inputs)]

    return tuple(
        autograd.run(lambda xs: start(xs, name, process_set, True), backward, list(tensors))
    )


def allgather_async(
    tensor: torch.Tensor, name: Optional[str] = None, process_set: Any = global_process_set
) -> int:
    return start([tensor], name, process_set).then(only).handle()


def grouped_allgather_async(
    tensors: Tensors, name: Optional[str] = None, process_set: Any = global_process_set
) -> int:
    return start(tensors, name, process_set).then(tuple).handle()
