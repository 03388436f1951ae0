"""Helpers that ``horovod.tensorflow`` exposes by accident, and that some libraries use."""

from typing import Any, Optional

from hvd_tf._core import reductions
from hvd_tf._core.horovod_helpers import num_rank_is_power_2 as check_num_rank_power_of_2
from hvd_tf._core.horovod_helpers import split_list
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops.allreduce import allreduce

__all__ = [
    "_allreduce",
    "_executing_eagerly",
    "check_num_rank_power_of_2",
    "gpu_available",
    "split_list",
]

_executing_eagerly = tf.executing_eagerly


def _allreduce(
    tensor: Any, name: Optional[str] = None, op: int = reductions.Sum, **options: Any
) -> Any:
    return allreduce(tensor, name=name, op=op, **options)


def gpu_available(framework: str = "tensorflow") -> bool:
    return compat.gpu_count() > 0
