"""Batch normalization over all ranks' examples."""

import functools
from typing import Any, List, Tuple

from hvd_tf._core.process_sets import global_process_set, has_peers
from hvd_tf._core.reductions import Sum
from hvd_tf._core.training import batch_norm
from hvd_tf._keras import compat
from hvd_tf._keras.compat import keras, keras_of, models
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import allreduce
from hvd_tf._tensorflow.training import variable_names


class _Synchronized:
    """What the layer has in every Keras."""

    # Keras' own layer sets these.
    axis: Any
    beta: Any
    epsilon: Any
    gamma: Any
    momentum: Any
    moving_mean: Any
    moving_variance: Any
    name: Any
    trainable: Any

    def __init__(self, fused: Any = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError(f"SyncBatchNormalization cannot be fused, but got fused={fused!r}.")
        for option in ("renorm", "virtual_batch_size", "adjustment"):
            if kwargs.get(option):
                raise ValueError(f"SyncBatchNormalization cannot take {option}={kwargs[option]!r}.")
        keras_of(self).check_backend()
        super().__init__(**keras_of(self).unfused, **kwargs)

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

        training = self.trainable and keras_of(self).training_flag(training)
        if tf.is_tensor(training):
            moments = tf.cond(tf.cast(training, tf.bool), batch_moments, moving_moments)
        else:
            moments = batch_moments() if training else moving_moments()
        if tf.is_tensor(training) or training:
            for variable, value in zip(moving, moments):
                keras_of(self).add_update(self, self._update(variable, value))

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


class SyncBatchNormalization(_Synchronized, keras.layers.BatchNormalization):  # type: ignore[name-defined]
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

    @staticmethod
    def for_keras(keras: Any) -> Any:
        """This layer's class for the module of another Keras, such as ``tf_keras``."""
        if compat.keras_of_class(keras.Model).is_standalone:
            raise ValueError("The standalone Keras has no SyncBatchNormalization. Use tf.keras.")
        return _class_for(keras.layers.BatchNormalization, keras.utils.get_custom_objects)


@functools.lru_cache(maxsize=None)
def _class_for(base: Any, get_custom_objects: Any) -> Any:
    found: Any = SyncBatchNormalization
    if not issubclass(found, base):
        found = type(base)(found.__name__, (_Synchronized, base), {"__module__": __name__})
    # Otherwise Keras 2 loads its own layer of this name, which knows nothing of the ranks.
    get_custom_objects().setdefault(found.__name__, found)
    return found


SyncBatchNormalization.for_keras(keras)


def check_layers(model: Any) -> None:
    """A subclassed model would neither train nor save the weights of another Keras' layer."""
    for holder in models.layers_of(model):
        values = vars(holder).values()
        for each in [*values, *(x for value in values if isinstance(value, list) for x in value)]:
            if isinstance(each, _Synchronized) and keras_of(each) != keras_of(model):
                raise TypeError(
                    f"The layer {each.name!r} is from {keras_of(each).package}, but its model is "
                    f"from {keras_of(model).package}. Use hvd.SyncBatchNormalization.for_keras."
                )


def _moments(x: Any, axes: List[int], mask: Any) -> Tuple[Any, Any, Any]:
    """The count, mean and variance of this rank's batch. An empty one gives zeros."""
    weights = tf.ones_like(x[..., :1]) if mask is None else tf.cast(mask, x.dtype)[..., None]
    weights = tf.stop_gradient(tf.broadcast_to(weights, tf.shape(x)))
    count = tf.reduce_sum(weights, axes, keepdims=True)
    mean = tf.reduce_sum(x * weights, axes, keepdims=True) / tf.maximum(count, 1.0)
    squares = tf.reduce_sum(tf.square(x - mean) * weights, axes, keepdims=True)
    return count, mean, squares / tf.maximum(count, 1.0)
