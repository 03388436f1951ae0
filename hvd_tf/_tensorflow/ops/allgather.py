"""Concatenating every rank's tensor."""

from typing import Any, List, Optional, Sequence

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.ops.backward import Backward


@compat.entry_point
def allgather(
    tensor: Any,
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """Returns all ranks' rows, in rank order.

    Args:
        tensor: At least a vector. Only dimension 0 may differ between ranks.
        name: What the ranks match this call by. Without one, they match calls by their order.
        ignore_name_scope: Leaves the enclosing name scopes out of the name.
        process_set: The ranks that take part.

    Raises:
        TypeError: The dtype cannot be sent.
        ValueError: ``process_set`` is not registered.
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on the dtype or a
            later dimension.

    Example::

        all_predictions = hvd.allgather(predictions)
    """
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@compat.entry_point
def grouped_allgather(
    tensors: Sequence[Any],
    name: Optional[str] = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """``allgather`` of a list of tensors, as one op. Returns a list.

    Dtypes may be mixed. Every rank lists its tensors in the same order. The other arguments and the
    errors are those of ``allgather``.

    Example::

        all_ids, all_scores = hvd.grouped_allgather([ids, scores])
    """
    if not tensors:
        return tensors
    base = keys.base("allgather", name, tensors, ignore_name_scope)
    return by_key(tensors, base, id_of(process_set))


def by_key(tensors: Sequence[Any], base: str, set_id: int, labels: Sequence[str] = ()) -> List[Any]:
    """The op, for callers that choose the key themselves."""
    return raw.run("allgather", base, set_id, labels, tensors=tensors).outputs


@tf.RegisterGradient("HvdTfAllgather")
def _gradient(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    first_rows = [op.outputs[-1][i] for i in backward.members]
    return backward.result(
        collective_gradients.allgather(backward, backward.grads, backward.inputs, first_rows)
    )
