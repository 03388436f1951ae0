"""Communication hooks for DistributedDataParallel, which checks their annotations."""

from typing import Any

import torch
import torch.distributed as dist

from hvd_tf._core.binding import calls
from hvd_tf._core.bootstrap import registry, startup
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.reductions import Average
from hvd_tf._torch.distributed import futures
from hvd_tf._torch.ops import allreduce
from hvd_tf._torch.ops.operation import only
from hvd_tf._torch.ops.reduction import Reduction


def allreduce_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages each bucket of gradients, whatever back end DDP runs on.

    Args:
        state: None for all ranks, a ``ProcessSet``, or a ``torch.distributed`` group.
        bucket: Given by DDP.

    Raises:
        RuntimeError: From ``backward``, if the ranks' buckets differ or a rank has left.

    Example:
        >>> model.register_comm_hook(None, ddp.allreduce_hook)
    """
    return _average(state, bucket.buffer(), "")


def fp16_compress_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """As ``allreduce_hook``, with its arguments and errors, but sends float16.

    Example:
        >>> model.register_comm_hook(None, ddp.fp16_compress_hook)
    """
    return _average(state, bucket.buffer(), "float16")


def bf16_compress_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """As ``allreduce_hook``, with its arguments and errors, but sends bfloat16.

    Example:
        >>> model.register_comm_hook(None, ddp.bf16_compress_hook)
    """
    return _average(state, bucket.buffer(), "bfloat16")


# DDP refuses any hook named "bf16_compress_hook" unless it has NCCL.
bf16_compress_hook.__name__ = "hvd_tf_bf16_compress_hook"


def _average(state: Any, buffer: torch.Tensor, wire: str) -> Any:
    startup.init()
    if isinstance(state, dist.ProcessGroup):
        state = registry.among_members(dist.get_process_group_ranks(state))
    how = Reduction(None, Average, state or global_process_set, wire=calls.dtype_code(wire))
    if buffer.is_sparse:
        operation = allreduce.start_sparse(buffer, how)
    else:
        operation = allreduce.start([buffer], how, in_place=True).then(only)
    return futures.of(operation.result, [buffer])
