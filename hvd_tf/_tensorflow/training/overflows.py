"""Shows all ranks an overflow in a gradient that stays local, so that their loss scalers agree."""

import math
from typing import Any, Sequence

from hvd_tf._tensorflow.compat import tf, v1


def in_any(grads: Sequence[Any]) -> Any:
    """A boolean tensor."""
    values = [each.values if isinstance(each, tf.IndexedSlices) else each for each in grads]
    finite = [tf.reduce_all(tf.math.is_finite(each)) for each in values if each.dtype.is_floating]
    return ~tf.reduce_all([True, *finite])


def planted(grad: Any, has_overflowed: Any) -> Any:
    """The gradient, or NaNs if the boolean tensor is true."""
    if isinstance(grad, tf.IndexedSlices):
        values = planted(grad.values, has_overflowed)
        return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
    return grad * tf.cast(v1.where_v2(has_overflowed, math.nan, 1.0), grad.dtype)
