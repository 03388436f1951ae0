"""Batch normalization over all ranks' examples."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from hvd_tf._core import job
from hvd_tf._core.reductions import Sum
from hvd_tf._torch.ops.allreduce import allreduce


class SyncBatchNorm(_BatchNorm):
    """Plain batch norm on the combined batch. Ranks' batch sizes may differ."""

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
        # In float64, since E[x^2] - E[x]^2 cancels.
        mean, variance = mean.double(), variance.double()
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * count
        total, first, second = allreduce(sums, op=Sum)
        mean = first / total
        variance = (second / total - mean * mean).clamp(min=0)
        if self.training and self.track_running_stats:
            self._track(mean, variance * total / (total - 1).clamp(min=1))
        scale = torch.rsqrt(variance + self.eps) * (1 if self.weight is None else self.weight)
        output = (x - mean.to(x.dtype).view(shape)) * scale.to(x.dtype).view(shape)
        return (output if self.bias is None else output + self.bias.view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
        self.num_batches_tracked += 1
        share = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)
