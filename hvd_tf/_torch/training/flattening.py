"""Flat views of a parameter in its memory's order, so that channels_last needs no copy."""

from typing import List

import torch

from hvd_tf._core.training import sharding


def _order(parameter: torch.Tensor) -> List[int]:
    return sorted(range(parameter.ndim), key=parameter.stride, reverse=True)


def is_split(parameter: torch.Tensor) -> bool:
    """Whether ``sharded=True`` divides it among the ranks. It has a flat view then."""
    return parameter.numel() >= sharding.MIN_ELEMENTS and (
        parameter.is_contiguous() or parameter.permute(_order(parameter)).is_contiguous()
    )


def flatten(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """``tensor`` has the parameter's shape. The result is a view if it has its strides too."""
    return (tensor if parameter.is_contiguous() else tensor.permute(_order(parameter))).reshape(-1)


def describe(parameter: torch.Tensor) -> str:
    """What the ranks must agree on for their flat views to match."""
    strides = "" if parameter.is_contiguous() else f" with strides {list(parameter.stride())}"
    return f" {list(parameter.shape)}{strides}"
