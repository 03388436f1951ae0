"""Where one variable's gradients wait for the last backward pass of their update."""

from typing import Any, Callable, List, Sequence

from hvd_tf._tensorflow.compat import tf

# Makes a variable from a name, a shape and a dtype. A size of None starts as 0, and may change.
Zeros = Callable[[str, Sequence[Any], Any], Any]


class DenseSum:
    """``factor`` is None, or a loss scale that the stored sum lacks."""

    def __init__(self, zeros: Zeros, source: Any, grad: Any) -> None:
        self.variables = [zeros("sum", source.shape, grad.dtype)]

    def plus(self, grad: Any, factor: Any) -> Any:
        return _times(self.variables[0].read_value(), factor) + grad

    def store(self, total: Any, factor: Any) -> List[Any]:
        inverse = None if factor is None else 1 / factor
        return [self.variables[0].assign(_times(total, inverse), read_value=False)]

    def clear(self, total: Any) -> List[Any]:
        return self.store(tf.zeros_like(total), None)


class Rows(DenseSum):
    """For sparse gradients. Repeated rows stay apart, as in one pass over all the examples."""

    def __init__(self, zeros: Zeros, source: Any, grad: Any) -> None:
        row = tf.TensorShape(source.shape).as_list()[1:]
        self.variables = [
            zeros("rows", [None, *row], grad.values.dtype),
            zeros("indices", [None], grad.indices.dtype),
        ]

    def plus(self, grad: Any, factor: Any) -> Any:
        values, indices = (each.read_value() for each in self.variables)
        values = tf.concat([_times(values, factor), grad.values], 0)
        indices = tf.concat([tf.cast(indices, grad.indices.dtype), grad.indices], 0)
        return tf.IndexedSlices(values, indices, grad.dense_shape)

    def store(self, total: Any, factor: Any) -> List[Any]:
        indices = tf.cast(total.indices, self.variables[1].dtype)
        writes = super().store(total.values, factor)
        return [*writes, self.variables[1].assign(indices, read_value=False)]

    def clear(self, total: Any) -> List[Any]:
        return self.store(no_rows(self.variables[0], total), None)


def no_rows(variable: Any, like: Any = None) -> Any:
    """An empty sparse gradient of the variable. ``like`` is another, whose types it gets."""
    shape = tf.TensorShape(variable.shape).as_list()
    values = tf.zeros([0, *shape[1:]], variable.dtype if like is None else like.dtype)
    if like is None:
        return tf.IndexedSlices(values, tf.zeros([0], tf.int64), tf.constant(shape, tf.int64))
    return tf.IndexedSlices(values, tf.zeros([0], like.indices.dtype), like.dense_shape)


def _times(tensor: Any, factor: Any) -> Any:
    return tensor if factor is None else tensor * tf.cast(factor, tensor.dtype)


def with_values(grad: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(change(grad.values), grad.indices, grad.dense_shape)
    return change(grad)


def identity(grad: Any) -> Any:
    """TensorFlow 1.15's would make a sparse gradient dense."""
    return tf.nest.map_structure(
        lambda x: None if x is None else tf.identity(x), grad, expand_composites=True
    )
