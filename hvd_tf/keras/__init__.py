"""Data-parallel Keras: ``import hvd_tf.keras as hvd``."""

from hvd_tf._core.basics import *
from hvd_tf._keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from hvd_tf._keras.values import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    reducescatter,
)
from hvd_tf._tensorflow.compression import Compression
from hvd_tf.keras import callbacks
