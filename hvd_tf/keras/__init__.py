"""Data-parallel Keras: ``import hvd_tf.keras as hvd``."""

from hvd_tf._combine_metrics import combine_metrics as combine_metrics
from hvd_tf._core.basics import *
from hvd_tf._keras.embedding import ShardedEmbedding as ShardedEmbedding
from hvd_tf._keras.evaluation import evaluate as evaluate
from hvd_tf._keras.optimizer import (
    DistributedOptimizer as DistributedOptimizer,
    PartialDistributedOptimizer as PartialDistributedOptimizer,
    load_model as load_model,
)
from hvd_tf._keras.values import (
    allgather as allgather,
    allreduce as allreduce,
    broadcast as broadcast,
    broadcast_global_variables as broadcast_global_variables,
    reducescatter as reducescatter,
)
from hvd_tf._tensorflow.compression import Compression as Compression
from hvd_tf._tensorflow.tables.parts import whole_tables as whole_tables
from hvd_tf._tensorflow.tables.saving import saving_tables as saving_tables
from hvd_tf.keras import callbacks as callbacks, elastic as elastic
