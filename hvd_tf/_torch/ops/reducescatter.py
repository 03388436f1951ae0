"""Combining every rank's tensor, and giving each rank a share of the rows."""

from typing import Any, List, Optional

import torch

from hvd_tf._core.binding.library import REDUCESCATTER
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.reductions import Average, choose
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import only
from hvd_tf._torch.ops.reduction import Reduction


def reducescatter(
    tensor: torch.Tensor,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """This member's block of the sum or mean. Rows left over go to the first members."""
    how = Reduction(name, choose(op), prescale_factor, postscale_factor, process_set)
    return how.run([tensor], compression, REDUCESCATTER)[0]


def grouped_reducescatter(
    tensors: Tensors,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> List[torch.Tensor]:
    how = Reduction(name, choose(op), prescale_factor, postscale_factor, process_set)
    return how.run(list(tensors), compression, REDUCESCATTER)


def reducescatter_async(
    tensor: torch.Tensor,
    name: Optional[str] = None,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = Reduction(name, choose(op), prescale_factor, postscale_factor, process_set)
    return how.start([tensor], REDUCESCATTER).then(only).handle()


def grouped_reducescatter_async(
    tensors: Tensors,
    name: Optional[str] = None,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = Reduction(name, choose(op), prescale_factor, postscale_factor, process_set)
    return how.start(list(tensors), REDUCESCATTER).then(tuple).handle()
