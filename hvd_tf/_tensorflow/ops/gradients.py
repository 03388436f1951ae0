"""TensorFlow's side of the rules in ``_core.training.collective_gradients``."""

from typing import Any, List, Sequence

from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import raw


class Backward(collective_gradients.Backward):
    """The backward pass of one op. ``grads`` and ``inputs`` hold its differentiable members."""

    def __init__(self, op: Any, grads: Sequence[Any]) -> None:
        self._op = op
        dtypes = [tf.as_dtype(dtype) for dtype in op.get_attr("T")]
        self.members = [
            i for i, dtype in enumerate(dtypes) if dtype.is_floating or dtype.is_complex
        ]
        self.inputs = [op.inputs[i] for i in self.members]
        self.grads = [_as_output(grads[i], op.outputs[i]) for i in self.members]
        self._set_id = op.get_attr("process_set")
        key = tf.compat.as_str(op.get_attr("key"))
        if not key and op.get_attr("Q"):  # a named eager call
            key = tf.compat.as_str(op.inputs[len(dtypes)].numpy())
        self._base = key and f"{key}/gradient"

    def result(self, grads: Sequence[Any]) -> List[Any]:
        """The members' gradients, in the list for all inputs that TensorFlow expects."""
        for grad, original in zip(grads, self.inputs):
            grad.set_shape(original.shape)
        by_input = dict(zip(self.members, grads))
        return [by_input.get(i) for i in range(len(self._op.inputs))]

    def allreduce(self, tensors: Sequence[Any], op: int, as_forward: bool = False) -> List[Any]:
        names = ("prescale", "postscale", "wire") if as_forward else ()
        options = {name: self._op.get_attr(name) for name in names}
        return raw.allreduce(tensors, self._base, self._set_id, op, **options) if tensors else []

    def allgather(self, tensors: Sequence[Any]) -> List[Any]:
        return raw.allgather(tensors, self._base, self._set_id) if tensors else []

    def alltoall(self, tensor: Any, splits: Any) -> Any:
        return raw.alltoall(tensor, self._base, self._set_id, splits)[0]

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
        return tensor[first : first + tf.shape(like, out_type=tf.int64)[0]]

    def padded(self, tensor: Any, like: Any) -> Any:
        return tf.concat([tensor, tf.zeros_like(like[tf.shape(tensor, out_type=tf.int64)[0] :])], 0)


def _as_output(grad: Any, output: Any) -> Any:
    """A dense gradient of the output's dtype, which ``tf.gradients`` does not ask of ``grad_ys``.

    An unused output gets zeros, since another rank may use it.
    """
    if grad is None:
        return tf.zeros_like(output)
    return tf.cast(tf.convert_to_tensor(grad), output.dtype)


@tf.RegisterGradient("HvdTfAllreduce")
def _allreduce(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    reduction, prescale = op.get_attr("reduction"), op.get_attr("prescale")
    return backward.result(
        collective_gradients.allreduce(
            backward, backward.grads, backward.inputs, reduction, prescale
        )
    )


@tf.RegisterGradient("HvdTfBroadcast")
def _broadcast(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    is_root = tf.equal(raw.query("rank"), op.get_attr("root_rank"))
    return backward.result(collective_gradients.broadcast(backward, backward.grads, is_root))


@tf.RegisterGradient("HvdTfAllgather")
def _allgather(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    first_rows = [op.outputs[-1][i] for i in backward.members]
    return backward.result(
        collective_gradients.allgather(backward, backward.grads, backward.inputs, first_rows)
    )


@tf.RegisterGradient("HvdTfAlltoall")
def _alltoall(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    return backward.result(
        collective_gradients.alltoall(backward, backward.grads, backward.inputs, op.outputs[1])
    )


@tf.RegisterGradient("HvdTfReducescatter")
def _reducescatter(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    reduction, scale = op.get_attr("reduction"), op.get_attr("prescale") * op.get_attr("postscale")
    return backward.result(
        collective_gradients.reducescatter(backward, backward.grads, reduction, scale)
    )


for _name in ("Query", "Iteration", "Barrier", "Join"):
    tf.no_gradient(f"HvdTf{_name}")
