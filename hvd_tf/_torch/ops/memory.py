"""Tensors as the engine needs them: contiguous, and on the CPU or on this rank's one GPU."""

import math
from typing import Any, List, Optional, Sequence

import torch

from hvd_tf._torch.ops import pool

_gpu: Optional[torch.device] = None


def usable(tensor: Any) -> torch.Tensor:
    """The tensor itself if the engine can read it where it is, or else a copy."""
    global _gpu
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"Expected a tensor, not {tensor!r:.200}.")
    if tensor.layout != torch.strided:
        raise ValueError(
            f"Expected a dense tensor, not {tensor.layout}. See sparse_allreduce_async."
        )
    if tensor.is_cuda:
        _gpu = _gpu or tensor.device
        if tensor.device != _gpu:
            tensor = tensor.detach().to(_gpu)
    elif not tensor.is_cpu:
        raise ValueError(f"Tensors must be on the CPU or a CUDA GPU, not on {tensor.device}.")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is on the CPU, and ``usable`` as it is."""
    is_dense = tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def by_device(tensors: Sequence[torch.Tensor]) -> List[List[torch.Tensor]]:
    """The engine takes a group that is all on the CPU, or all on the GPU."""
    parts = [[x for x in tensors if x.is_cuda == on_gpu] for on_gpu in (False, True)]
    return [part for part in parts if part]


def empty(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    size = math.prod(shape) * like.element_size()
    if like.is_cuda or size < pool.MIN_BYTES:
        return like.new_empty(shape)
    return like.new_empty(0).set_(pool.take(size), 0, tuple(shape))  # type: ignore[call-overload]
