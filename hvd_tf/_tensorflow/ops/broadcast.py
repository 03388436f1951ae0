"""Copying one rank's tensor to all."""

from typing import Any, List, Optional, Sequence

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.ops.backward import Backward


@compat.entry_point
def broadcast(
    tensor: Any,
    root_rank: int,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """Returns the root's value on every rank.

    Args:
        tensor: Of the root's shape and dtype on every rank.
        root_rank: A rank of the job, also within a process set.
        name: What the ranks match this call by. Without one, they match calls by their order.
        ignore_name_scope: Leaves the enclosing name scopes out of the name.
        process_set: The ranks that take part.

    Raises:
        TypeError: The dtype cannot be sent.
        ValueError: ``process_set`` is not registered.
        tf.errors.InvalidArgumentError: ``root_rank`` is not a member.
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on shape, dtype or
            root.

    Example::

        epoch = hvd.broadcast(epoch, root_rank=0)
    """
    return grouped_broadcast([tensor], root_rank, name, ignore_name_scope, process_set)[0]


@compat.entry_point
def grouped_broadcast(
    tensors: Sequence[Any],
    root_rank: int,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """``broadcast`` of a list of tensors, as one op. Returns a list.

    Dtypes may be mixed. Every rank lists its tensors in the same order. The other arguments and the
    errors are those of ``broadcast``.

    Example::

        epoch, rate = hvd.grouped_broadcast([epoch, rate], root_rank=0)
    """
    if not tensors:
        return tensors
    base = keys.base("broadcast", name, tensors, ignore_name_scope)
    return by_key(tensors, base, id_of(process_set), root_rank)


def by_key(
    tensors: Sequence[Any], base: str, set_id: int, root_rank: int, labels: Sequence[str] = ()
) -> List[Any]:
    """The op, for callers that choose the key themselves."""
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    shares = tf.executing_eagerly() or all(map(_is_snapshot, tensors))
    attributes = dict(root_rank=root_rank, root_shares_input=shares)
    return raw.run("broadcast", base, set_id, labels, tensors=tensors, **attributes)


def _is_snapshot(tensor: Any) -> bool:
    """Whether nothing can change the tensor's buffer, as a reference variable's updates would."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor.op.type == "ReadVariableOp"


@tf.RegisterGradient("HvdTfBroadcast")
def _gradient(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    is_root = tf.equal(raw.query("rank"), op.get_attr("root_rank"))
    return backward.result(collective_gradients.broadcast(backward, backward.grads, is_root))
