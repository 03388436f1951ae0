"""Collectives on plain values.

They give a tensor when eager and inside a traced step. In a v1 graph they run at once, in Keras'
session, and give NumPy.
"""

from typing import Any, Optional

from hvd_tf._core import reductions
from hvd_tf._keras import compat
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import allgather as gathering
from hvd_tf._tensorflow.ops import allreduce as reducing
from hvd_tf._tensorflow.ops import broadcast as broadcasting
from hvd_tf._tensorflow.ops import reducescatter as scattering
from hvd_tf._tensorflow.training import variables


@tf_compat.entry_point
def allreduce(
    value: Any,
    name: Optional[str] = None,
    average: Optional[bool] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Optional[int] = None,
    compression: Any = Compression.none,
) -> Any:
    """Combines every rank's value, element by element.

    Args:
        value: A number, a list, an array or a tensor.
        name: Pairs this call with the other ranks'. Unnamed calls pair up in order.
        average: The deprecated way to choose between ``Average`` and ``Sum``.
        prescale_factor: Multiplies each rank's value.
        postscale_factor: Multiplies the result.
        op: How the values are combined. The default is ``Average``.
        compression: ``hvd.Compression.fp16`` halves the bytes that travel.

    Raises:
        ValueError: Both ``op`` and ``average`` are given.
        tf.errors.FailedPreconditionError: The ranks' shapes or dtypes differ.

    Example:
        >>> mean_accuracy = hvd.allreduce(accuracy)
    """
    op = reductions.choose(op, average)
    factors = dict(prescale_factor=prescale_factor, postscale_factor=postscale_factor)
    return _run(reducing.allreduce, value, name=name, op=op, compression=compression, **factors)


@tf_compat.entry_point
def allgather(value: Any, name: Optional[str] = None) -> Any:
    """Concatenates every rank's value along the first axis, in rank order.

    Args:
        value: A list, an array or a tensor. Its length may differ between ranks.
        name: Pairs this call with the other ranks'. Unnamed calls pair up in order.

    Raises:
        tf.errors.FailedPreconditionError: The ranks' dtypes or other dimensions differ.

    Example:
        >>> all_predictions = hvd.allgather(predictions)
    """
    return _run(gathering.allgather, value, name=name)


@tf_compat.entry_point
def broadcast(value: Any, root_rank: int, name: Optional[str] = None) -> Any:
    """Returns the value that one rank passes.

    Args:
        value: A number, a list, an array or a tensor, of the root's shape and dtype.
        root_rank: The rank whose value all ranks get.
        name: Pairs this call with the other ranks'. Unnamed calls pair up in order.

    Raises:
        tf.errors.FailedPreconditionError: The ranks' shapes, dtypes or roots differ.

    Example:
        >>> first_epoch = hvd.broadcast(first_epoch, root_rank=0)
    """
    return _run(broadcasting.broadcast, value, name=name, root_rank=root_rank)


@tf_compat.entry_point
def reducescatter(value: Any, name: Optional[str] = None, op: int = reductions.Average) -> Any:
    """Combines every rank's value, and gives each rank its share of the rows.

    Args:
        value: A list, an array or a tensor.
        name: Pairs this call with the other ranks'. Unnamed calls pair up in order.
        op: How the values are combined.

    Raises:
        tf.errors.FailedPreconditionError: The ranks' shapes or dtypes differ.

    Example:
        >>> my_rows = hvd.reducescatter(counts, op=hvd.Sum)
    """
    return _run(scattering.reducescatter, value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Gives the graph's global variables the root's values, at once, in Keras' session.

    Args:
        root_rank: The rank whose values all ranks get.

    Raises:
        RuntimeError: Eager execution is on. Use ``BroadcastGlobalVariablesCallback``.

    Example:
        >>> hvd.broadcast_global_variables(0)
    """
    op = variables.broadcast_global_variables(root_rank)
    compat.run(op)


def _run(collective: Any, value: Any, **options: Any) -> Any:
    result = collective(tf.convert_to_tensor(value), **options)
    has_no_session = tf.executing_eagerly() or tf_compat.function_name(v1.get_default_graph())
    return result if has_no_session else compat.run(result)
