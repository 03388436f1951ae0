"""Keeps glibc from returning DDP's gradients to the system at every step.

Backward allocates each CPU gradient afresh, and faulting its pages in again costs more than
reducing it. DDP frees them out of our sight, so they cannot be held as DistributedOptimizer's are.
"""

import torch

from hvd_tf._core import heap
from hvd_tf._torch import compat


def notice_bucket(tensor: torch.Tensor) -> None:
    if tensor.is_cpu and compat.is_in_backward():
        heap.keep_freed_memory()
