"""Compares gradients between the ranks without sending them."""

from typing import Any, Sequence

from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import allgather


def are_same_on_all_ranks(grads: Sequence[Any], base: str, set_id: int) -> Any:
    """A boolean vector, with an element for each gradient. Eight bytes travel for each."""
    with tf.device("/cpu:0"):
        (everyones,) = allgather.by_key([[list(map(_fingerprint, grads))]], base, set_id)
        return tf.reduce_all(tf.equal(everyones, everyones[:1]), axis=0)


def _fingerprint(grad: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.bitwise.bitwise_xor(_fingerprint(grad.values), _fingerprint(grad.indices))
    row = tf.pad(tf.reshape(grad, [1, -1]), [[0, 0], [0, 1]])  # tf.fingerprint refuses an empty one
    return tf.bitcast(tf.fingerprint(row)[0], tf.int64)
