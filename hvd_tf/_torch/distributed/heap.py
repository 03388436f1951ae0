"""Keeps glibc from returning DDP's gradients to the system at every step.

Backward allocates each CPU gradient afresh, and faulting its pages in again costs more than
reducing it. DDP frees them out of our sight, so they cannot be held as DistributedOptimizer's are.
"""

import ctypes
import functools
import os

import torch

from hvd_tf._torch import compat

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 30
_LARGEST_BLOCK = 32 << 20  # as far as glibc would raise its threshold by itself


def notice_bucket(tensor: torch.Tensor) -> None:
    if tensor.is_cpu and compat.is_in_backward():
        _keep_freed_memory()


@functools.lru_cache(maxsize=None)
def _keep_freed_memory() -> None:
    is_users_choice = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    if not is_users_choice:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
