"""Fails a step on a condition that only the running step knows."""

from typing import Any

from hvd_tf._core import job
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import broadcast, xla_library


def passed_on(values: Any, unless: Any, message: str) -> Any:
    """Returns the tensors in ``values``, unless the boolean tensor is true when the step runs.

    Then the step raises ValueError if it is eager, and InvalidArgumentError in a graph.
    """
    if tf.executing_eagerly():
        if unless:
            raise ValueError(message)
        return values
    if xla_library.is_compiling():
        # XLA drops assertions. The engine refuses this root, with the message as the call's name.
        check = compat.cond(
            unless,
            lambda: broadcast.by_key([0], message, 0, root_rank=job.size())[0],
            lambda: tf.constant(0),
        )
    else:
        check = tf.Assert(tf.logical_not(unless), [message])
    with tf.control_dependencies([check]):
        return tf.nest.map_structure(tf.identity, values, expand_composites=True)
