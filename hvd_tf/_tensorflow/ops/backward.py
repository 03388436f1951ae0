"""TensorFlow's side of the rules in ``_core.training.collective_gradients``."""

from typing import Any, List, Sequence

from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import raw, xla_shapes


class Backward(collective_gradients.Backward):
    """The backward pass of one op. ``grads`` and ``inputs`` hold its differentiable members."""

    def __init__(self, op: Any, grads: Sequence[Any]) -> None:
        self._op = op
        dtypes = [tf.as_dtype(dtype) for dtype in op.get_attr("T")]
        self.members = [
            i for i, dtype in enumerate(dtypes) if dtype.is_floating or dtype.is_complex
        ]
        self.inputs = [op.inputs[i] for i in self.members]
        self.grads = [as_output(grads[i], op.outputs[i]) for i in self.members]
        self._set_id = op.get_attr("process_set")
        key = key_of(op)
        self._base = key and f"{key}/gradient"
        self._has_fixed_rows = xla_shapes.fixes_rows(op.get_attr("labels"))

    def result(self, grads: Sequence[Any]) -> List[Any]:
        """The members' gradients, in the list for all inputs that TensorFlow expects."""
        for grad, original in zip(grads, self.inputs):
            grad.set_shape(original.shape)
        by_input = dict(zip(self.members, grads))
        return [by_input.get(i) for i in range(len(self._op.inputs))]

    def allreduce(self, tensors: Sequence[Any], op: int, as_forward: bool = False) -> List[Any]:
        names = ("prescale", "postscale", "wire") if as_forward else ()
        options = {name: self._op.get_attr(name) for name in names}
        return self._run("allreduce", tensors, reduction=op, **options) if tensors else []

    def allgather(self, tensors: Sequence[Any]) -> List[Any]:
        shapes = [original.shape for original in self.inputs]
        return self._run("allgather", tensors, result_shapes=shapes).outputs if tensors else []

    def alltoall(self, tensor: Any, splits: Any) -> Any:
        equal = self._has_fixed_rows
        return self._run("alltoall", [tensor], splits=splits, equal=equal).outputs[0]

    def _run(self, kind: str, tensors: Sequence[Any], **arguments: Any) -> Any:
        if compat.hides_outer_loops():
            first, count = (len(self._op.get_attr(name)) for name in "TQ")
            arguments["counters"] = list(self._op.inputs)[first : first + count]
        return raw.run(kind, self._base, self._set_id, tensors=tensors, **arguments)

    def size(self) -> Any:
        return tf.cast(raw.query("size", self._set_id), tf.float64)

    def scaled(self, tensor: Any, factor: Any) -> Any:
        return tensor * tf.cast(tf.convert_to_tensor(factor, tf.float64), tensor.dtype)

    def equal(self, tensor: Any, other: Any) -> Any:
        return tf.cast(tf.equal(tensor, tf.cast(other, tensor.dtype)), tensor.dtype)

    def masked(self, tensor: Any, mask: Any) -> Any:
        is_kept = mask if mask.dtype == tf.bool else tf.not_equal(mask, tf.zeros_like(mask))
        return v1.where_v2(is_kept, tensor, tf.zeros_like(tensor))

    def conj(self, tensor: Any) -> Any:
        return tf.math.conj(tensor)

    def rows(self, tensor: Any, first: Any, like: Any) -> Any:
        if self._has_fixed_rows:  # XLA needs a slice's start as a constant, which loops hide
            return tf.gather(tensor, first + tf.range(like.shape[0], dtype=tf.int64))
        return tensor[first : first + tf.shape(like, out_type=tf.int64)[0]]

    def padded(self, tensor: Any, like: Any) -> Any:
        if self._has_fixed_rows:  # every row was sent
            return tensor
        return tf.concat([tensor, tf.zeros_like(like[tf.shape(tensor, out_type=tf.int64)[0] :])], 0)


def key_of(op: Any) -> str:
    key = op.get_attr("key")
    if not key and op.get_attr("Q"):  # a named eager call
        key = op.inputs[len(op.get_attr("T"))].numpy()
    return tf.compat.as_str(key)


def as_output(grad: Any, output: Any) -> Any:
    """A dense gradient of the output's dtype, which ``tf.gradients`` does not ask of ``grad_ys``.

    An unused output gets zeros, since another rank may use it.
    """
    if grad is None:
        grad = tf.zeros_like(output)
    grad = tf.cast(tf.convert_to_tensor(grad), output.dtype)
    if not tf.executing_eagerly() and grad.shape.is_compatible_with(output.shape):
        grad.set_shape(output.shape)  # which XLA needs
    return grad
