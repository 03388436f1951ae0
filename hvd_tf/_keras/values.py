"""Collectives on plain values. They give a tensor when eager, and NumPy in graph mode."""

from typing import Any, Optional

from hvd_tf._core import reductions
from hvd_tf._keras import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import allgather as gathering
from hvd_tf._tensorflow.ops import allreduce as reducing
from hvd_tf._tensorflow.ops import broadcast as broadcasting
from hvd_tf._tensorflow.ops import reducescatter as scattering
from hvd_tf._tensorflow.training import variables


def allreduce(
    value: Any,
    name: Optional[str] = None,
    average: Optional[bool] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Optional[int] = None,
    compression: Any = Compression.none,
) -> Any:
    op = reductions.choose(op, average)
    factors = dict(prescale_factor=prescale_factor, postscale_factor=postscale_factor)
    return _run(reducing.allreduce, value, name=name, op=op, compression=compression, **factors)


def allgather(value: Any, name: Optional[str] = None) -> Any:
    return _run(gathering.allgather, value, name=name)


def broadcast(value: Any, root_rank: int, name: Optional[str] = None) -> Any:
    return _run(broadcasting.broadcast, value, name=name, root_rank=root_rank)


def reducescatter(value: Any, name: Optional[str] = None, op: int = reductions.Average) -> Any:
    return _run(scattering.reducescatter, value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Runs at once, in Keras' session. Graph mode only."""
    op = variables.broadcast_global_variables(root_rank)
    compat.run(op)


def _run(collective: Any, value: Any, **options: Any) -> Any:
    result = collective(tf.convert_to_tensor(value), **options)
    return result if tf.executing_eagerly() else compat.run(result)
