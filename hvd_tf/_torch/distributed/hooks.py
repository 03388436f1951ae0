"""Communication hooks for DistributedDataParallel, which checks their annotations."""

import collections
from typing import Any, Dict

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from hvd_tf._core.binding import calls
from hvd_tf._core.bootstrap import registry, startup
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.reductions import Average
from hvd_tf._torch import compat
from hvd_tf._torch.distributed import futures, heap
from hvd_tf._torch.ops import allreduce
from hvd_tf._torch.ops.operation import only
from hvd_tf._torch.ops.reduction import Reduction

_lanes: Dict[Any, futures.Lane] = collections.defaultdict(futures.Lane)  # by process set


@compat.eager
def allreduce_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages each bucket of gradients, whatever back end DDP runs on.

    Over PyTorch's "nccl", CUDA buckets are left to that back end.

    Args:
        state: None for all ranks, a ``ProcessSet``, or a ``torch.distributed`` group.
        bucket: Given by DDP.

    Raises:
        RuntimeError: From ``backward``, if the ranks' buckets differ or a rank has left.

    Example:
        >>> model.register_comm_hook(None, ddp.allreduce_hook)
    """
    return _average(state, bucket, "", default_hooks.allreduce_hook)


@compat.eager
def fp16_compress_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """As ``allreduce_hook``, with its arguments and errors, but sends float16.

    Example:
        >>> model.register_comm_hook(None, ddp.fp16_compress_hook)
    """
    return _average(state, bucket, "float16", default_hooks.fp16_compress_hook)


@compat.eager
def bf16_compress_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """As ``allreduce_hook``, with its arguments and errors, but sends bfloat16.

    Example:
        >>> model.register_comm_hook(None, ddp.bf16_compress_hook)
    """
    return _average(state, bucket, "bfloat16", default_hooks.bf16_compress_hook)


# DDP refuses any hook named "bf16_compress_hook" unless it has NCCL.
bf16_compress_hook.__name__ = "hvd_tf_bf16_compress_hook"


def _is_on_nccl(group: Any, buffer: torch.Tensor) -> bool:
    return buffer.is_cuda and "cuda:nccl" in dist.get_backend_config(group)


def _average(state: Any, bucket: dist.GradBucket, wire: str, pytorchs_hook: Any) -> Any:
    buffer = bucket.buffer()
    group = state if isinstance(state, dist.ProcessGroup) else None
    # DDP launches collectives of its own during backward. NCCL forbids two communicators to
    # launch in no common order, as PyTorch's and our engine's would.
    if _is_on_nccl(group, buffer):
        if state not in (group, global_process_set):
            raise ValueError(
                f'Over "nccl", the hook\'s state must be None or a torch.distributed group, not '
                f'{state}. Pass DDP\'s group, or use the "hvd_tf" back end.'
            )
        return pytorchs_hook(group, bucket)
    startup.init()
    heap.notice_bucket(buffer)
    if isinstance(state, dist.ProcessGroup):
        state = registry.among_members(dist.get_process_group_ranks(state))
    how = Reduction(None, Average, state or global_process_set, wire=calls.dtype_code(wire))
    if buffer.is_sparse:
        operation = allreduce.start_sparse(buffer, how)
    else:
        operation = allreduce.start([buffer], how, in_place=True).then(only)
    return futures.of(operation.result, [buffer], _lanes[how.process_set.process_set_id])
