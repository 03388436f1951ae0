"""Data-parallel PyTorch, with Horovod's interface: ``import hvd_tf.torch as hvd``."""

from hvd_tf._core.basics import *
from hvd_tf._torch.batch_norm import SyncBatchNorm
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.ops.allgather import (
    allgather,
    allgather_async,
    grouped_allgather,
    grouped_allgather_async,
)
from hvd_tf._torch.ops.allreduce import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    sparse_allreduce_async,
)
from hvd_tf._torch.ops.alltoall import alltoall, alltoall_async
from hvd_tf._torch.ops.barrier import barrier, join
from hvd_tf._torch.ops.broadcast import broadcast, broadcast_, broadcast_async, broadcast_async_
from hvd_tf._torch.ops.operation import poll, synchronize
from hvd_tf._torch.ops.reducescatter import (
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from hvd_tf._torch.training.optimizer import DistributedOptimizer
from hvd_tf._torch.training.replicas import check_replicas
from hvd_tf._torch.training.state import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
