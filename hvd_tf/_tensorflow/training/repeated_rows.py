"""Merges the repeated rows of a sparse gradient, so that fewer travel.

Merging changes the gradient's norm, and the square of its values. So it is done only where the
gradient goes straight to a rule that starts by summing such rows, or that is linear in them.
"""

from typing import Any

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1


def are_summed_by(optimizer: Any) -> bool:
    """Whether a v1 optimizer's update is the same with merged rows."""
    # The base class sums them for every rule, and gradient descent is linear.
    known = (v1.train.Optimizer, v1.train.GradientDescentOptimizer)
    return any(compat.takes_sparse_gradients_as(optimizer, each) for each in known)


def merged(grad: Any) -> Any:
    if not isinstance(grad, tf.IndexedSlices):
        return grad
    rows, places = tf.unique(grad.indices)
    sums = tf.math.unsorted_segment_sum(grad.values, places, tf.size(rows))
    return tf.IndexedSlices(sums, rows, grad.dense_shape)
