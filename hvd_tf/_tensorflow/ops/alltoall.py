"""Sending each rank its own rows."""

from typing import Any, List, Optional

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.ops.backward import Backward


@compat.entry_point
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """Sends consecutive blocks of rows to the members.

    Args:
        tensor: At least a vector. Only dimension 0 may differ between ranks.
        splits: The rows for each member, each below 2**31. By default, the blocks are equal.
        name: What the ranks match this call by. Without one, they match calls by their order.
        ignore_name_scope: Leaves the enclosing name scopes out of the name.
        process_set: The ranks that take part.

    Returns:
        The rows received, in rank order. With ``splits``, ``(rows, received_splits)``.

    Raises:
        TypeError: The dtype cannot be sent, or ``splits`` are not integers.
        ValueError: ``process_set`` is not registered.
        tf.errors.InvalidArgumentError: The splits do not fit the rows or the members.
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on the dtype or a
            later dimension.

    Example::

        tokens, counts = hvd.alltoall(tokens, splits=tokens_for_each_rank)
    """
    base = keys.base("alltoall", name, [tensor], ignore_name_scope)
    counts = _as_int32([] if splits is None else splits)
    (rows,), received = raw.run(
        "alltoall", base, id_of(process_set), tensors=[tensor], splits=counts, equal=splits is None
    )
    return rows if splits is None else (rows, received)


def _as_int32(splits: Any) -> Any:
    """The op takes int32, and a plain cast would read a split of 2**32 + 1 as 1."""
    with tf.device("/cpu:0"):
        given = tf.convert_to_tensor(splits)
        if given.shape.num_elements() == 0:  # an empty list converts to floats
            return tf.cast(given, tf.int32)
        if not given.dtype.is_integer:
            raise TypeError(f"splits must be integers, not {given.dtype.name}.")
        if given.dtype.max <= tf.int32.max:
            return tf.cast(given, tf.int32)
        wide, narrow = tf.cast(given, tf.int64), tf.cast(given, tf.int32)
        is_kept = tf.reduce_all(tf.equal(tf.cast(narrow, tf.int64), wide))
        listed = tf.strings.reduce_join(tf.as_string(tf.reshape(wide, [-1])), separator=", ")
        message = f"alltoall: each split must be from 0 to {tf.int32.max}, but splits is "
        with tf.control_dependencies([tf.Assert(is_kept, [message + listed])]):
            return tf.identity(narrow)


@tf.RegisterGradient("HvdTfAlltoall")
def _gradient(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    return backward.result(
        collective_gradients.alltoall(backward, backward.grads, backward.inputs, op.outputs[1])
    )
