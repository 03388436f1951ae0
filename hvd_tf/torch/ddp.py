"""For DistributedDataParallel. Importing this registers the ``hvd_tf`` back end."""

from hvd_tf._torch.distributed import rendezvous as _rendezvous
from hvd_tf._torch.distributed.fused import (
    OptimizerHookState,
    _hook_then_optimizer,  # noqa: F401
    hook_then_optimizer,
)
from hvd_tf._torch.distributed.hooks import allreduce_hook, bf16_compress_hook, fp16_compress_hook

__all__ = [
    "OptimizerHookState",
    "allreduce_hook",
    "bf16_compress_hook",
    "fp16_compress_hook",
    "hook_then_optimizer",
]

_OptimizerHookState = OptimizerHookState  # PyTorch's name

_rendezvous.register()
