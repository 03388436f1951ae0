"""Helpers that ``horovod.tensorflow`` exposes by accident, and that some libraries use."""

from typing import Any, List, Optional, Sequence

from hvd_tf._core import reductions
from hvd_tf._core.training import grouping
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


def check_num_rank_power_of_2(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0


def gpu_available(framework: str = "tensorflow") -> bool:
    return compat.gpu_count() > 0


def split_list(items: Sequence[Any], count: int) -> List[List[Any]]:
    return [
        [items[i] for i in part] for part in grouping.cut(list(range(len(items))), items, count)
    ]
