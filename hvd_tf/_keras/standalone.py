"""``horovod.keras``, where it differs from ``horovod.tensorflow.keras``.

It means the standalone Keras where that is installed. Calls that get no Keras object must be told.
"""

import functools
from typing import Any, Callable, Optional

from hvd_tf._core import reductions
from hvd_tf._keras import compat, values
from hvd_tf._keras import optimizer as wrapping
from hvd_tf._tensorflow.compat import entry_point
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import keys

__all__ = [
    "DistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "load_model",
    "reducescatter",
]


def DistributedOptimizer(
    optimizer: Any,
    name: Optional[str] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = reductions.Average,
    num_groups: int = 0,
    groups: Any = None,
    sharded: bool = False,
    check_replicas: bool = True,
) -> Any:
    """``hvd_tf.keras.DistributedOptimizer``, with its arguments in another order."""
    return wrapping.DistributedOptimizer(**locals())


@functools.wraps(wrapping.load_model)
def load_model(*args: Any, keras: Any = None, **kwargs: Any) -> Any:
    return wrapping.load_model(*args, keras=keras or compat.standalone(), **kwargs)


def _in_its_session(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every Keras runs ops in the default session, if there is one."""

    @entry_point
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keras = compat.standalone() if keys.v1_graph() is not None else None
        if keras is None:
            return function(*args, **kwargs)
        with compat.keras_of_class(keras.Model).session().as_default():
            return function(*args, **kwargs)

    return call


allgather = _in_its_session(values.allgather)
allreduce = _in_its_session(values.allreduce)
broadcast = _in_its_session(values.broadcast)
broadcast_global_variables = _in_its_session(values.broadcast_global_variables)
reducescatter = _in_its_session(values.reducescatter)
