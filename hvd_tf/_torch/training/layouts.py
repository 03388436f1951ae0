"""Whether a gradient is missing, sparse or dense, as a number that the ranks can reduce by Max."""

from typing import Any

import torch

MISSING = 0
DENSE = 1 << 16  # between the two: sparse, with one less than that many sparse dimensions


def of(grad: Any) -> int:
    return MISSING if grad is None else 1 + grad.sparse_dim() if grad.is_sparse else DENSE


def zeros(parameter: torch.Tensor, layout: int) -> torch.Tensor:
    if layout == DENSE:
        return torch.zeros_like(parameter)
    indices = parameter.new_empty((layout - 1, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[layout - 1 :]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def convert(grad: torch.Tensor, layout: int) -> torch.Tensor:
    if of(grad) == layout:
        return grad
    return grad.to_dense() if layout == DENSE else grad.to_dense().to_sparse(layout - 1)
