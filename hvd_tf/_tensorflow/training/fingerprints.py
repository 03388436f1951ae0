"""Compares gradients between the ranks without sending them."""

from typing import Any, Sequence

from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import allgather, xla_library

_ODD = 0x2545F4914F6CDD1D
_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int64}  # by their bytes


def are_same_on_all_ranks(grads: Sequence[Any], base: str, set_id: int) -> Any:
    """A boolean vector, with an element for each gradient. Eight bytes travel for each."""
    with tf.device("/cpu:0"):
        (everyones,) = allgather.by_key([[list(map(_fingerprint, grads))]], base, set_id)
        return tf.reduce_all(tf.equal(everyones, everyones[:1]), axis=0)


def _fingerprint(grad: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.bitwise.bitwise_xor(_fingerprint(grad.values), _fingerprint(grad.indices))
    grad = tf.convert_to_tensor(grad)
    if xla_library.is_compiling():
        return _arithmetic_fingerprint(tf.reshape(grad, [-1]))
    row = tf.pad(tf.reshape(grad, [1, -1]), [[0, 0], [0, 1]])  # tf.fingerprint refuses an empty one
    return tf.bitcast(tf.fingerprint(row)[0], tf.int64)


def _arithmetic_fingerprint(values: Any) -> Any:
    """XLA has no ``tf.fingerprint``. This sums a hash of each element's bits and place."""
    if values.dtype.is_complex:
        values = tf.concat([tf.math.real(values), tf.math.imag(values)], 0)
    bits = tf.cast(tf.bitcast(values, _INTEGERS[values.dtype.size]), tf.int64)
    mixed = (bits + tf.range(tf.size(bits, tf.int64)) * _ODD) * _ODD
    return tf.reduce_sum(tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, 32)) * _ODD)
