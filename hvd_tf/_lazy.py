"""Loads the names of ``hvd_tf`` on first use. A test holds the table to ``__init__.py``."""

import importlib
import sys
from typing import Any, List

_NAMES_BY_MODULE = {
    "_core.basics": "init shutdown is_initialized rank size local_rank local_size cross_rank "
    "cross_size is_homogeneous mpi_built mpi_enabled mpi_threads_supported gloo_built gloo_enabled "
    "nccl_built cuda_built rocm_built ddl_built ccl_built ProcessSet global_process_set "
    "add_process_set remove_process_set Average Sum Adasum Min Max Product HorovodInternalError "
    "BitwiseAnd BitwiseOr BitwiseXor start_timeline stop_timeline",
    "_core.objects": "broadcast_object broadcast_object_fn allgather_object",
    "_launcher.function": "run",
    "_tensorflow.ops.allreduce": "allreduce grouped_allreduce",
    "_tensorflow.ops.allgather": "allgather grouped_allgather",
    "_tensorflow.ops.alltoall": "alltoall",
    "_tensorflow.ops.broadcast": "broadcast grouped_broadcast",
    "_tensorflow.ops.reducescatter": "reducescatter grouped_reducescatter",
    "_tensorflow.ops.send_receive": "send recv",
    "_tensorflow.ops.barrier": "barrier",
    "_tensorflow.training.join": "join",
    "_tensorflow.compression": "Compression",
    "_tensorflow.ops.queries": "rank_op size_op local_rank_op local_size_op "
    "process_set_included_op",
    "_tensorflow.training.variables": "broadcast_ broadcast_variables broadcast_global_variables",
    "_tensorflow.training.tape": "DistributedGradientTape PartialDistributedGradientTape",
    "_tensorflow.session.config": "session_config",
    "_tensorflow.session.monitored": "BroadcastGlobalVariablesHook MonitoredTrainingSession",
    "_tensorflow.session.supervisor": "Supervisor",
    "_tensorflow.training.replicas": "check_replicas CheckReplicasHook",
    "_tensorflow.export.strip": "strip_collectives",
    "_tensorflow.session.estimator": "run_config",
    "_tensorflow.session.join_hook": "JoinHook",
    "_tensorflow.session.metrics_hook": "CombineMetricsHook",
    "_tensorflow.embedding": "grouped_lookup",
    "_tables": "ShardedEmbedding embedding_column",
    "_tensorflow.tables.parts": "whole_tables",
    "_tensorflow.tables.saving": "saving_tables",
    "_combine_metrics": "combine_metrics",
    "_distributed_optimizer": "DistributedOptimizer",
    "_keras.batch_norm": "SyncBatchNormalization",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
NAMES = sorted([*_MODULE_OF, "elastic"])


def load(name: str) -> Any:
    if name == "elastic":
        return importlib.import_module("hvd_tf.elastic")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'hvd_tf' has no attribute {name!r}")
    module = importlib.import_module(f"hvd_tf.{_MODULE_OF[name]}")
    return vars(sys.modules["hvd_tf"]).setdefault(name, getattr(module, name))


def listing() -> List[str]:
    return sorted({*vars(sys.modules["hvd_tf"]), *NAMES})
