"""Batch normalization over all ranks' examples."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from hvd_tf._core import job
from hvd_tf._core.reductions import Sum
from hvd_tf._core.training import batch_norm
from hvd_tf._torch.ops.allreduce import allreduce


class SyncBatchNorm(_BatchNorm):
    """Batch norm on all ranks' examples together. The ranks' batch sizes may differ.

    It takes inputs of shape ``(batch, channels, ...)``. In training, every rank must run its
    forward and backward passes.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics, or None for their plain mean.
        affine: Whether to learn a scale and a shift.
        track_running_stats: Whether to keep statistics for evaluation.

    Raises:
        ValueError: In ``forward``, if the input has fewer than two dimensions.

    Example:
        >>> block = nn.Sequential(nn.Conv2d(3, 64, 3), hvd.SyncBatchNorm(64), nn.ReLU())
    """

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"Expected a batch and channels, not the shape {list(input.shape)}.")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if (not self.training and self.running_mean is not None) or job.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
        count = x.numel() // x.shape[1]
        variance, mean = torch.var_mean(x, axes, correction=0) if count else [x.sum(axes)] * 2
        # Combining subtracts E[x]^2 from E[x^2], which would cancel in float32.
        mean, variance = mean.double(), variance.double()
        total, mean, variance = batch_norm.combine(
            batch_norm.Moments(torch.full_like(mean, count), mean, variance),
            lambda sums: allreduce(torch.stack(list(sums)), op=Sum).unbind(),
            torch.clamp_min,
        )
        if self.training and self.track_running_stats:
            self._track(mean, variance * total / (total - 1).clamp(min=1), total)
        scale = torch.rsqrt(variance + self.eps) * (1 if self.weight is None else self.weight)
        output = (x - mean.to(x.dtype).view(shape)) * scale.to(x.dtype).view(shape)
        return (output if self.bias is None else output + self.bias.view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self: Any, mean: torch.Tensor, variance: torch.Tensor, total: torch.Tensor) -> None:
        self.num_batches_tracked += 1
        share = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        shares = (total > 0).to(self.running_mean.dtype) * share  # an empty batch changes nothing
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), shares)
        self.running_var.lerp_(variance.to(self.running_var.dtype), shares)
