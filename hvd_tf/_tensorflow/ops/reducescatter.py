"""Combining every rank's tensor, and giving each rank a share of the rows."""

from typing import Any, List, Optional, Sequence

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.ops.backward import Backward
from hvd_tf._tensorflow.ops.reducer import Reducer


@compat.entry_point
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = reductions.Average,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Returns this member's block of the sum or mean. Rows left over go to the first members.

    Args:
        tensor: At least a vector, of one shape and dtype on all ranks.
        device_dense: A ``tf.device`` for the op.
        compression: ``Compression.fp16``, or any object with ``compress`` and ``decompress``.
        op: ``Average`` or ``Sum``.
        name: What the ranks match this call by. Without one, they match calls by their order.
        process_set: The ranks that take part.
        ignore_name_scope: Leaves the enclosing name scopes out of the name.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.

    Raises:
        TypeError: ``op`` does not apply to the dtype.
        ValueError: ``process_set`` is not registered.
        tf.errors.InvalidArgumentError: ``op`` is another reduction.
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on shape, dtype or
            options.

    Example::

        my_shard = hvd.reducescatter(gradient, op=hvd.Sum)
    """
    op = reductions.choose(op)
    reducer = Reducer(op, prescale_factor, postscale_factor, compression, device_dense, "")
    base = keys.base("reducescatter", name, [tensor], ignore_name_scope)
    return reducer.reduce_dense("reducescatter", [tensor], base, id_of(process_set))[0]


@compat.entry_point
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = reductions.Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """``reducescatter`` of a list of tensors, as one op. Returns a list.

    Dtypes may be mixed. Every rank lists its tensors in the same order. The other arguments and the
    errors are those of ``reducescatter``.

    Example::

        my_shards = hvd.grouped_reducescatter(gradients)
    """
    op = reductions.choose(op)
    reducer = Reducer(op, prescale_factor, postscale_factor, compression, device_dense, "")
    base = keys.base("reducescatter", None, tensors, False)
    return tensors and reducer.reduce_dense("reducescatter", tensors, base, id_of(process_set))


@tf.RegisterGradient("HvdTfReducescatter")
def _gradient(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    reduction, scale = op.get_attr("reduction"), op.get_attr("prescale") * op.get_attr("postscale")
    return backward.result(
        collective_gradients.reducescatter(backward, backward.grads, reduction, scale)
    )
