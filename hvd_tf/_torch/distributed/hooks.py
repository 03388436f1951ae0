"""Communication hooks for DistributedDataParallel, which checks their annotations.

Their state is None for all ranks, a ``ProcessSet``, or a ``torch.distributed`` group.
"""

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
    """Averages each bucket."""
    return _average(state, bucket.buffer(), "")


def fp16_compress_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The same, sending float16."""
    return _average(state, bucket.buffer(), "float16")


def bf16_compress_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The same, sending bfloat16."""
    return _average(state, bucket.buffer(), "bfloat16")


# DDP refuses any hook of that name unless it has NCCL.
bf16_compress_hook.__name__ = "hvd_tf_bf16_compress_hook"


def _average(state: Any, buffer: torch.Tensor, wire: str) -> Any:
    startup.init()
    if isinstance(state, dist.ProcessGroup):
        state = registry.among_members(dist.get_process_group_ranks(state))
    process_set = state or global_process_set
    if buffer.is_sparse:
        operation = allreduce.start_sparse(buffer, None, Average, process_set)
    else:
        how = Reduction(None, Average, 1, 1, process_set, calls.dtype_code(wire))
        operation = how.start([buffer], in_place=True).then(only)
    return futures.of(operation.result, [buffer])
