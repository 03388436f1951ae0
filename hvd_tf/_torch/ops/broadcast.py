"""Copying one rank's tensor to all. ``root_rank`` is a rank of the job, also within a set."""

from typing import Any, Optional, Sequence

import torch

from hvd_tf._core import job
from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.reductions import Average
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


def start(
    tensors: Tensors, root: int, name: Optional[str], process_set: Any, **options: Any
) -> Operation:
    return Operation(library.BROADCAST, tensors, name, process_set, root=root, **options)


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> torch.Tensor:
    def backward(first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        means = Reduction(autograd.gradient_name(name), Average, 1, 1, process_set).run(grads)
        return means if job.rank() == root_rank else list(map(torch.zeros_like, means))

    return autograd.run(
        lambda xs: start(xs, root_rank, name, process_set, inline_progress=True), backward, [tensor]
    )[0]


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> torch.Tensor:
    return start(
        [tensor], root_rank, name, process_set, in_place=True, inline_progress=True
    ).result()[0]


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> int:
    return start([tensor], root_rank, name, process_set).then(only).handle()


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> int:
    return start([tensor], root_rank, name, process_set, in_place=True).then(only).handle()
