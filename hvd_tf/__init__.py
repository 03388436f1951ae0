"""Data-parallel training for TensorFlow graph code: ``import hvd_tf as hvd``.

Names load on first use, so that the basics work where TensorFlow is not installed.
"""

import typing as _typing

__version__ = "0.1.0"

# Editors and type checkers read these imports. At run time, _lazy loads the same names.
if _typing.TYPE_CHECKING:
    from hvd_tf import elastic as elastic
    from hvd_tf._core.basics import *
    from hvd_tf._core.objects import (
        broadcast_object as broadcast_object,
        broadcast_object_fn as broadcast_object_fn,
        allgather_object as allgather_object,
    )
    from hvd_tf._launcher.function import run as run
    from hvd_tf._tensorflow.ops.allreduce import (
        allreduce as allreduce,
        grouped_allreduce as grouped_allreduce,
    )
    from hvd_tf._tensorflow.ops.allgather import (
        allgather as allgather,
        grouped_allgather as grouped_allgather,
    )
    from hvd_tf._tensorflow.ops.alltoall import alltoall as alltoall
    from hvd_tf._tensorflow.ops.broadcast import (
        broadcast as broadcast,
        grouped_broadcast as grouped_broadcast,
    )
    from hvd_tf._tensorflow.ops.reducescatter import (
        reducescatter as reducescatter,
        grouped_reducescatter as grouped_reducescatter,
    )
    from hvd_tf._tensorflow.ops.send_receive import send as send, recv as recv
    from hvd_tf._tensorflow.ops.barrier import barrier as barrier
    from hvd_tf._tensorflow.training.join import join as join
    from hvd_tf._tensorflow.compression import Compression as Compression
    from hvd_tf._tensorflow.ops.queries import (
        rank_op as rank_op,
        size_op as size_op,
        local_rank_op as local_rank_op,
        local_size_op as local_size_op,
        process_set_included_op as process_set_included_op,
    )
    from hvd_tf._tensorflow.training.variables import (
        broadcast_ as broadcast_,
        broadcast_variables as broadcast_variables,
        broadcast_global_variables as broadcast_global_variables,
    )
    from hvd_tf._tensorflow.training.tape import (
        DistributedGradientTape as DistributedGradientTape,
        PartialDistributedGradientTape as PartialDistributedGradientTape,
    )
    from hvd_tf._tensorflow.session.config import session_config as session_config
    from hvd_tf._tensorflow.session.monitored import (
        BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook,
        MonitoredTrainingSession as MonitoredTrainingSession,
    )
    from hvd_tf._tensorflow.session.supervisor import Supervisor as Supervisor
    from hvd_tf._tensorflow.training.replicas import (
        check_replicas as check_replicas,
        CheckReplicasHook as CheckReplicasHook,
    )
    from hvd_tf._tensorflow.export.strip import strip_collectives as strip_collectives
    from hvd_tf._tensorflow.session.estimator import run_config as run_config
    from hvd_tf._tensorflow.session.join_hook import JoinHook as JoinHook
    from hvd_tf._tensorflow.session.metrics_hook import CombineMetricsHook as CombineMetricsHook
    from hvd_tf._tensorflow.embedding import grouped_lookup as grouped_lookup
    from hvd_tf._tables import (
        ShardedEmbedding as ShardedEmbedding,
        embedding_column as embedding_column,
    )
    from hvd_tf._tensorflow.tables.parts import whole_tables as whole_tables
    from hvd_tf._tensorflow.tables.saving import saving_tables as saving_tables
    from hvd_tf._combine_metrics import combine_metrics as combine_metrics
    from hvd_tf._distributed_optimizer import DistributedOptimizer as DistributedOptimizer
    from hvd_tf._keras.batch_norm import SyncBatchNormalization as SyncBatchNormalization
else:
    from hvd_tf._lazy import NAMES as __all__, listing as __dir__, load as __getattr__
