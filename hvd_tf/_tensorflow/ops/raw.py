"""Builds or runs one collective op, given the base of its key and the id of its process set."""

import functools
import re
from typing import Any, List, Optional, Sequence, Tuple

from hvd_tf._core.binding import library
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import build, call_site, keys

_KINDS = ("Allreduce", "Broadcast", "Allgather", "Alltoall", "Reducescatter", "Barrier", "Join")
OP_TYPES = tuple(f"HvdTf{kind}" for kind in _KINDS)

_ops = build.ops()


def _reduce(
    op: Any,
    tensors: Sequence[Any],
    base: str,
    set_id: int,
    reduction: int,
    prescale: float = 1.0,
    postscale: float = 1.0,
    wire: str = "",
    labels: Sequence[str] = (),
) -> List[Any]:
    tensors = _convert(tensors, base, reduction)
    attributes = dict(reduction=reduction, prescale=prescale, postscale=postscale, wire=wire)
    return _run(op, base, set_id, labels, tensors=tensors, **attributes)


allreduce = functools.partial(_reduce, _ops.hvd_tf_allreduce)
reducescatter = functools.partial(_reduce, _ops.hvd_tf_reducescatter)


def broadcast(
    tensors: Sequence[Any], base: str, set_id: int, root_rank: int, labels: Sequence[str] = ()
) -> List[Any]:
    tensors = _convert(tensors, base)
    shares = tf.executing_eagerly() or all(map(_is_snapshot, tensors))
    attributes = dict(root_rank=root_rank, root_shares_input=shares)
    return _run(_ops.hvd_tf_broadcast, base, set_id, labels, tensors=tensors, **attributes)


def _is_snapshot(tensor: Any) -> bool:
    """Whether nothing can change its buffer. A reference variable's updates would."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor.op.type == "ReadVariableOp"


def allgather(
    tensors: Sequence[Any], base: str, set_id: int, labels: Sequence[str] = ()
) -> List[Any]:
    return _run(_ops.hvd_tf_allgather, base, set_id, labels, tensors=_convert(tensors, base))[0]


def alltoall(tensor: Any, base: str, set_id: int, splits: Any) -> Tuple[Any, Any]:
    """The rows received, and how many came from each member."""
    given = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int32)
    if not given.dtype.is_integer:
        raise TypeError(f"splits must be integers, not {given.dtype.name}.")
    inputs = dict(tensors=_convert([tensor], base), splits=tf.cast(given, tf.int32))
    (rows,), counts = _run(_ops.hvd_tf_alltoall, base, set_id, (), equal=splits is None, **inputs)
    return rows, counts


def barrier(base: str, set_id: int) -> Any:
    return _run(_ops.hvd_tf_barrier, base, set_id, ())


def join(base: str) -> Any:
    return _run(_ops.hvd_tf_join, base, 0, ())


def query(what: str, set_id: int = 0, name: Optional[str] = None) -> Any:
    return _ops.hvd_tf_query(what=what, process_set=set_id, name=name)


def _convert(values: Sequence[Any], base: str, reduction: Optional[int] = None) -> List[Any]:
    tensors = [tf.convert_to_tensor(value) for value in values]
    for tensor in tensors:
        problem = library.dtype_problem(tensor.dtype.base_dtype.name, reduction)
        if problem:
            raise TypeError(f"{base!r}: {problem}" if base else problem)
    return tensors


def _run(op: Any, base: str, set_id: int, labels: Sequence[str], **arguments: Any) -> Any:
    arguments.update(labels=list(labels), origin=call_site.here(), process_set=set_id)
    if tf.executing_eagerly():
        # TensorFlow keeps a kernel for every set of attributes, so the name goes in as a tensor.
        return op(qualifiers=[tf.constant(base)] if base else [], key="", **arguments)
    graph = v1.get_default_graph()
    if compat.is_compiled_by_xla(graph):
        raise ValueError(
            f"XLA cannot compile the collective {base!r}. Pass jit_compile=False to tf.function "
            "or model.compile, or compile only an inner function that holds no collective."
        )
    counters = compat.loop_counters(graph, _ops.hvd_tf_iteration)
    name = "hvd_" + re.sub(r"[^A-Za-z0-9]+", "_", base[-200:]).strip("_")
    outputs = op(qualifiers=counters, key=keys.numbered(base, set_id), name=name, **arguments)
    if "tensors" in arguments:
        compat.run_independently(tf.nest.flatten(outputs)[0].op)
    return outputs
