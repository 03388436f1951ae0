"""Passing a tensor from one rank to another, and its gradient back."""

import operator
from typing import Any, List, Optional, Sequence

from hvd_tf._core import messages
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import backward, raw


@compat.entry_point
def send(
    tensor: Any, dest_rank: int, name: Optional[str] = None, process_set: Any = global_process_set
) -> Any:
    """Sends a tensor to one rank. The op ends once that rank has received it.

    Returns a scalar zero, which stands for the receiver's loss: differentiating it, or a sum that
    holds it, fetches the tensor's gradient from the receiver. Scaling the zero does not scale that
    gradient. The zero has the dtype of a floating-point tensor, and is otherwise float32.

    Args:
        tensor: A dense tensor of any dtype that ``broadcast`` takes.
        dest_rank: The rank that receives. It is a rank of the job, also within a process set.
        name: Pairs the call with a ``recv``. Messages of one name, or of none, pair up in order.
            Name scopes are ignored, since the two ranks build different graphs.
        process_set: A set that holds both ranks. Its other members take no part.

    Raises:
        TypeError: The dtype cannot be sent.
        ValueError: ``process_set`` is not registered.
        tf.errors.InvalidArgumentError: ``dest_rank`` is not a member.
        tf.errors.FailedPreconditionError: On both ranks, if they disagree on shape or dtype.
        tf.errors.UnknownError: The receiver has left the job.

    Example::

        train_op = optimizer.minimize(hvd.send(first_stage(images), dest_rank=1))
    """
    tensor = tf.convert_to_tensor(tensor)
    token = _send(tensor, operator.index(dest_rank), messages.name_of(name), id_of(process_set))
    return tf.cast(token, tensor.dtype.base_dtype) if tensor.dtype.is_floating else token


@compat.entry_point
def recv(
    shape: Any,
    dtype: Any,
    source_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
    anchor: Any = None,
) -> Any:
    """Returns the tensor that one rank sends.

    Args:
        shape: That of the tensor sent, as sizes or as a tensor. The first size may be None.
        dtype: That of the tensor sent.
        source_rank: The rank that sends. It is a rank of the job, also within a process set.
        name: Pairs the call with a ``send``. Messages of one name, or of none, pair up in order.
        process_set: A set that holds both ranks. Its other members take no part.
        anchor: Something whose gradient this rank computes: a small variable, or what an earlier
            ``send`` returned. Computing it then sends the result's gradient to the sender, which
            must ask for it. The anchor's own gradient is unchanged. The receive starts once the
            anchor has a value.

    Raises:
        TypeError: The dtype cannot be sent, or ``anchor`` is not floating-point.
        ValueError: ``shape`` lacks a size but the first, or ``process_set`` is not registered.
        tf.errors.InvalidArgumentError: ``source_rank`` is not a member.
        tf.errors.FailedPreconditionError: On both ranks, if they disagree on shape or dtype.
        tf.errors.UnknownError: The sender has left the job.

    Example::

        hidden = hvd.recv([None, 128], tf.float32, source_rank=0, anchor=bias)
        train_op = optimizer.minimize(loss_of(hidden @ kernel + bias))
    """
    peer = operator.index(source_rank)
    messages.check_source(peer)
    anchors = [] if anchor is None else [tf.convert_to_tensor(anchor)]
    if anchors and not anchors[0].dtype.is_floating:
        raise TypeError(f"anchor must be floating-point, not {anchors[0].dtype.name}.")
    return _recv(_sizes(shape), dtype, peer, messages.name_of(name), id_of(process_set), anchors)


def _sizes(shape: Any) -> Any:
    """As the op takes them: int64, with -1 for any number of rows."""
    if tf.is_tensor(shape):
        return tf.cast(shape, tf.int64)
    sizes = shape.as_list() if isinstance(shape, tf.TensorShape) else list(shape)
    if any(size is None for size in sizes[1:]):
        raise ValueError(f"shape must give every size but the first, not {sizes}.")
    if not any(map(tf.is_tensor, sizes)):
        return tf.constant([-1 if n is None else operator.index(n) for n in sizes], tf.int64)
    return tf.stack([tf.cast(-1 if size is None else size, tf.int64) for size in sizes])


def _send(tensor: Any, peer: int, base: str, set_id: int, reply_to: Any = ()) -> Any:
    return raw.run("send", base, set_id, tensors=[tensor], peer=peer, reply_to=reply_to).token


def _recv(
    shape: Any,
    dtype: Any,
    peer: int,
    base: str,
    set_id: int,
    anchors: Sequence[Any],
    reply_to: Any = (),
) -> Any:
    dtype = tf.as_dtype(dtype).base_dtype
    raw.check_dtype(dtype, base)
    arguments = dict(shape=shape, T=[dtype], peer=peer, anchors=anchors, reply_to=reply_to)
    return raw.run("recv", base, set_id, **arguments).outputs[0]


def _way_back(op: Any) -> Any:
    base = messages.gradient_name(backward.key_of(op))
    return op.get_attr("peer"), base, op.get_attr("process_set")


def _has_gradient(tensor: Any) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex


@tf.RegisterGradient("HvdTfSend")
def _send_gradient(op: Any, token_grad: Any, _: Any) -> List[Any]:
    tensor, grads = op.inputs[0], [None] * len(op.inputs)
    if _has_gradient(tensor):
        # The token's gradient may be all that runs the sends of later gradients. The tensor makes
        # a second derivative ask the peer, where it would otherwise drop a term in silence.
        anchors = [tensor] if token_grad is None else [tensor, token_grad]
        shape = tf.shape(tensor, out_type=tf.int64)
        peer, base, set_id = _way_back(op)
        grad = _recv(shape, tensor.dtype, peer, base, set_id, anchors, op.outputs[1])
        grad.set_shape(tensor.shape)
        grads[0] = grad
    return grads


@tf.RegisterGradient("HvdTfRecv")
def _recv_gradient(op: Any, grad: Any, _: Any) -> List[Any]:
    others = len(op.inputs) - len(op.get_attr("A"))
    if others == len(op.inputs) or not _has_gradient(op.outputs[0]):
        return [None] * len(op.inputs)
    peer, base, set_id = _way_back(op)
    token = _send(backward.as_output(grad, op.outputs[0]), peer, base, set_id, op.outputs[1])
    anchors = list(op.inputs)[others:]
    return [None] * others + [tf.zeros_like(x) + tf.cast(token, x.dtype) for x in anchors]
