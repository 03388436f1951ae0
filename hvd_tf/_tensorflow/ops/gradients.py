"""Gradients of the collectives. Each is a collective itself, so every rank must compute it.

Allreduce gives the gradient of the sum of all ranks' losses. So does alltoall. Broadcast and
allgather give that of their mean, and reducescatter n times that of their sum, as in Horovod, to
whose factors existing scripts are tuned.
"""

from typing import Any, Callable, List, Sequence

from hvd_tf._core.reductions import Adasum, Average, Product, Sum
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import raw


class _Backward:
    """The differentiable members of one op, and the collectives of its backward pass."""

    def __init__(self, op: Any, grads: Sequence[Any]) -> None:
        self._op = op
        dtypes = [tf.as_dtype(dtype) for dtype in op.get_attr("T")]
        self.members = [
            i for i, dtype in enumerate(dtypes) if dtype.is_floating or dtype.is_complex
        ]
        # Zeros for unused outputs, since another rank may use them.
        self.grads = [
            tf.zeros_like(op.outputs[i]) if grads[i] is None else grads[i] for i in self.members
        ]
        self.set_id = op.get_attr("process_set")
        key = tf.compat.as_str(op.get_attr("key"))
        if not key and op.get_attr("Q"):  # a named eager call
            key = tf.compat.as_str(op.inputs[len(dtypes)].numpy())
        self.base = key and f"{key}/gradient"

    def inputs(self) -> List[Any]:
        return [self._op.inputs[i] for i in self.members]

    def allreduce(self, tensors: Sequence[Any], reduction: int, **options: Any) -> List[Any]:
        if not tensors:
            return []
        return raw.allreduce(tensors, self.base, self.set_id, reduction, **options)

    def result(self, grads: Sequence[Any]) -> List[Any]:
        by_input = dict(zip(self.members, grads))
        return [by_input.get(i) for i in range(len(self._op.inputs))]


@tf.RegisterGradient("HvdTfAllreduce")
def _allreduce(op: Any, *grads: Any) -> List[Any]:
    backward = _Backward(op, grads)
    reduction, prescale = op.get_attr("reduction"), op.get_attr("prescale")
    is_linear = reduction in (Sum, Average, Adasum)
    totals = backward.allreduce(
        backward.grads,
        reduction if is_linear else Sum,
        prescale=prescale,
        postscale=op.get_attr("postscale"),
        wire=tf.compat.as_str(op.get_attr("wire")),
    )
    if is_linear:
        return backward.result(totals)
    inputs = [x * tf.cast(prescale, x.dtype) for x in backward.inputs()]
    if reduction == Product:
        slopes = _products_of_others(inputs, backward.allreduce)
    else:
        slopes = _shares_of_extreme(inputs, reduction, backward.allreduce)
    return backward.result([total * slope for total, slope in zip(totals, slopes)])


def _shares_of_extreme(inputs: List[Any], reduction: int, allreduce: Callable) -> List[Any]:
    """One where this rank holds the extreme. Ties share it, as in ``tf.reduce_max``."""
    extremes = allreduce(inputs, reduction)
    holds = [tf.cast(tf.equal(x, extreme), x.dtype) for x, extreme in zip(inputs, extremes)]
    return [mine / holders for mine, holders in zip(holds, allreduce(holds, Sum))]


def _products_of_others(inputs: List[Any], allreduce: Callable) -> List[Any]:
    """Zeros are counted apart, so that nothing is divided by one."""
    zeros = [tf.cast(tf.equal(x, tf.zeros_like(x)), x.dtype) for x in inputs]
    nonzero = [x + zero for x, zero in zip(inputs, zeros)]
    products, zero_counts = allreduce(nonzero, Product), allreduce(zeros, Sum)
    return [
        tf.math.conj(v1.where_v2(tf.equal(count, zero), product / mine, tf.zeros_like(mine)))
        for mine, zero, product, count in zip(nonzero, zeros, products, zero_counts)
    ]


@tf.RegisterGradient("HvdTfBroadcast")
def _broadcast(op: Any, *grads: Any) -> List[Any]:
    backward = _Backward(op, grads)
    is_root = tf.equal(raw.query("rank"), op.get_attr("root_rank"))
    means = backward.allreduce(backward.grads, Average)
    return backward.result([v1.where_v2(is_root, mean, tf.zeros_like(mean)) for mean in means])


@tf.RegisterGradient("HvdTfAllgather")
def _allgather(op: Any, *grads: Any) -> List[Any]:
    backward = _Backward(op, grads)
    own_rows = []
    for i, mean in zip(backward.members, backward.allreduce(backward.grads, Average)):
        first = op.outputs[-1][i]
        rows = mean[first : first + tf.shape(op.inputs[i], out_type=tf.int64)[0]]
        rows.set_shape(op.inputs[i].shape)
        own_rows.append(rows)
    return backward.result(own_rows)


@tf.RegisterGradient("HvdTfAlltoall")
def _alltoall(op: Any, *grads: Any) -> List[Any]:
    backward = _Backward(op, grads)
    if not backward.members:
        return backward.result([])
    sent, _ = raw.alltoall(backward.grads[0], backward.base, backward.set_id, op.outputs[1])
    unsent = tf.zeros_like(op.inputs[0][tf.shape(sent)[0] :])
    whole = tf.concat([sent, unsent], 0)
    whole.set_shape(op.inputs[0].shape)
    return backward.result([whole])


@tf.RegisterGradient("HvdTfReducescatter")
def _reducescatter(op: Any, *grads: Any) -> List[Any]:
    backward = _Backward(op, grads)
    if not backward.members:
        return backward.result([])
    factor = tf.constant(op.get_attr("prescale") * op.get_attr("postscale"), tf.float64)
    if op.get_attr("reduction") == Sum:
        factor *= tf.cast(raw.query("size", backward.set_id), tf.float64)
    scaled = [tf.convert_to_tensor(grad) * tf.cast(factor, grad.dtype) for grad in backward.grads]
    wholes = raw.allgather(scaled, backward.base, backward.set_id)
    for whole, original in zip(wholes, backward.inputs()):
        whole.set_shape(original.shape)
    return backward.result(wholes)


for _name in ("Query", "Iteration", "Barrier", "Join"):
    tf.no_gradient(f"HvdTf{_name}")
