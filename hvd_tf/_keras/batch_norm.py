"""Batch normalization over all ranks' examples."""

from typing import Any, List, Tuple

from hvd_tf._core.process_sets import global_process_set, has_peers
from hvd_tf._core.reductions import Sum
from hvd_tf._core.training import batch_norm
from hvd_tf._keras import compat
from hvd_tf._keras.compat import keras
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import allreduce
from hvd_tf._tensorflow.training import variable_names


class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[name-defined]
    """Keras' ``BatchNormalization``, with the statistics of all ranks' batches together.

    The ranks' batch sizes may differ. While training, every rank must call the layer.

    Args:
        fused: Must be False.
        **kwargs: The arguments of ``keras.layers.BatchNormalization``.

    Raises:
        ValueError: ``fused``, ``renorm``, ``virtual_batch_size`` or ``adjustment`` is set.

    Example:
        >>> x = hvd.SyncBatchNormalization(momentum=0.9)(x)
    """

    def __init__(self, fused: Any = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError(f"SyncBatchNormalization cannot be fused, but got fused={fused!r}.")
        for option in ("renorm", "virtual_batch_size", "adjustment"):
            if kwargs.get(option):
                raise ValueError(f"SyncBatchNormalization cannot take {option}={kwargs[option]!r}.")
        super().__init__(**compat.UNFUSED, **kwargs)

    @tf_compat.entry_point
    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        x = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
        ndim = len(x.shape)
        kept = [axis % ndim for axis in tf.nest.flatten(self.axis)]
        moving = [self.moving_mean, self.moving_variance]

        def batch_moments() -> List[Any]:
            return self._combined_moments(x, [i for i in range(ndim) if i not in kept], mask)

        def moving_moments() -> List[Any]:
            return [tf.cast(each, x.dtype) for each in moving]

        training = self.trainable and compat.training_flag(training)
        if tf.is_tensor(training):
            moments = tf.cond(tf.cast(training, tf.bool), batch_moments, moving_moments)
        else:
            moments = batch_moments() if training else moving_moments()
        if tf.is_tensor(training) or training:
            for variable, value in zip(moving, moments):
                compat.add_update(self, self._update(variable, value))

        shape = [x.shape[i] if i in kept else 1 for i in range(ndim)]
        mean, variance, beta, gamma = (
            None if each is None else tf.reshape(tf.cast(each, x.dtype), shape)
            for each in (*moments, self.beta, self.gamma)
        )
        return tf.cast(
            tf.nn.batch_normalization(x, mean, variance, beta, gamma, self.epsilon), inputs.dtype
        )

    def _update(self, variable: Any, value: Any) -> Any:
        def update() -> Any:
            change = tf.cast(variable, value.dtype) - value
            return variable.assign_sub(tf.cast(change * (1 - self.momentum), variable.dtype))

        return update

    def _combined_moments(self, x: Any, axes: List[int], mask: Any) -> List[Any]:
        def sum_over_ranks(sums: List[Any]) -> List[Any]:
            if not has_peers(global_process_set):
                return sums
            name = variable_names.agreed_path(self.moving_mean) or self.name
            return allreduce.by_key(sums, f"moments of {name}", 0, Sum)

        local = batch_norm.Moments(*(tf.cast(each, tf.float64) for each in _moments(x, axes, mask)))
        _, mean, variance = batch_norm.combine(local, sum_over_ranks, tf.maximum)
        return [
            tf.reshape(tf.cast(each, x.dtype), self.moving_mean.shape) for each in (mean, variance)
        ]


def _moments(x: Any, axes: List[int], mask: Any) -> Tuple[Any, Any, Any]:
    """The count, mean and variance of this rank's batch. An empty one gives zeros."""
    weights = tf.ones_like(x[..., :1]) if mask is None else tf.cast(mask, x.dtype)[..., None]
    weights = tf.stop_gradient(tf.broadcast_to(weights, tf.shape(x)))
    count = tf.reduce_sum(weights, axes, keepdims=True)
    mean = tf.reduce_sum(x * weights, axes, keepdims=True) / tf.maximum(count, 1.0)
    squares = tf.reduce_sum(tf.square(x - mean) * weights, axes, keepdims=True)
    return count, mean, squares / tf.maximum(count, 1.0)
