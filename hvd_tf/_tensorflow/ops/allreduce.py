"""Combining every rank's tensor, element by element."""

from typing import Any, List, Optional, Sequence

from hvd_tf._core import job, reductions
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import collective_gradients
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.ops.backward import Backward
from hvd_tf._tensorflow.ops.reducer import Reducer


@compat.entry_point
def allreduce(
    tensor: Any,
    average: Optional[bool] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns ``postscale_factor * op(prescale_factor * tensor)`` over all ranks.

    Args:
        tensor: Of one shape and dtype on all ranks. The rows of ``tf.IndexedSlices`` are gathered
            from all ranks instead.
        average: Deprecated. True means ``op=Average``, and False ``op=Sum``.
        device_dense: A ``tf.device`` for the op.
        device_sparse: The same, for ``tf.IndexedSlices``.
        compression: ``Compression.fp16``, or any object with ``compress`` and ``decompress``.
        op: ``Average`` (the default), ``Sum``, ``Min``, ``Max``, ``Product``, ``Adasum``,
            or for integers and bool ``BitwiseAnd``, ``BitwiseOr`` or ``BitwiseXor``.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        name: What the ranks match this call by. Without one, they match calls by their order.
        process_set: The ranks that take part.
        ignore_name_scope: Leaves the enclosing name scopes out of the name.

    Raises:
        TypeError: ``op`` does not apply to the dtype.
        ValueError: ``op`` or ``process_set`` is invalid, or ``init`` has not been called.
        NotImplementedError: ``tf.IndexedSlices`` are scaled, or ``op`` is not a sum or mean.
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on shape, dtype or
            options.

    Example::

        mean_loss = hvd.allreduce(loss, name="loss")
    """
    op = reductions.choose(op, average)
    reducer = Reducer(
        op, prescale_factor, postscale_factor, compression, device_dense, device_sparse
    )
    return _reduce(reducer, [tensor], name, process_set, ignore_name_scope)[0]


@compat.entry_point
def grouped_allreduce(
    tensors: Sequence[Any],
    average: Optional[bool] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    name: Optional[str] = None,
) -> Any:
    """``allreduce`` of a list of tensors, as one op. Returns a list.

    Dtypes may be mixed, and so may dense and sparse tensors. Every rank lists its tensors in the
    same order. The other arguments and the errors are those of ``allreduce``.

    Example::

        correct, seen = hvd.grouped_allreduce([correct, seen], op=hvd.Sum)
    """
    op = reductions.choose(op, average)
    reducer = Reducer(
        op, prescale_factor, postscale_factor, compression, device_dense, device_sparse
    )
    return tensors and _reduce(reducer, tensors, name, process_set, ignore_name_scope)


def _reduce(
    reducer: Reducer, tensors: Sequence[Any], name: Optional[str], process_set: Any, unscoped: bool
) -> Any:
    job.current()  # as in Horovod, an allreduce cannot be built before init
    base = keys.base("allreduce", name, tensors, unscoped)
    results = reducer.reduce(tensors, base, id_of(process_set))
    for result in results:
        reduced_gradients.mark_for_script(result, process_set)
    return results


def by_key(tensors: Sequence[Any], base: str, set_id: int, op: int) -> List[Any]:
    """The op on dense tensors, for callers that choose the key themselves."""
    return raw.run("allreduce", base, set_id, tensors=tensors, reduction=op)


@tf.RegisterGradient("HvdTfAllreduce")
def _gradient(op: Any, *grads: Any) -> List[Any]:
    backward = Backward(op, grads)
    options = op.get_attr("reduction"), op.get_attr("prescale")
    return backward.result(
        collective_gradients.allreduce(backward, backward.grads, backward.inputs, *options)
    )
