"""Builds or runs one collective op, given the base of its key."""

import functools
import re
from typing import Any, List, Optional, Sequence

from hvd_tf._core import library
from hvd_tf._tensorflow import build, compat, keys, origin
from hvd_tf._tensorflow.compat import tf, v1

OP_TYPES = ("HvdTfAllreduce", "HvdTfBroadcast", "HvdTfAllgather")

_ops = build.ops()


def allreduce(
    tensors: Sequence[Any],
    base: str,
    reduction: int,
    prescale: float = 1.0,
    postscale: float = 1.0,
    wire: str = "",
    labels: Sequence[str] = (),
) -> List[Any]:
    tensors = _convert(tensors, base, reduction)
    attributes = dict(reduction=reduction, prescale=prescale, postscale=postscale, wire=wire)
    return _run(_ops.hvd_tf_allreduce, tensors, base, labels, **attributes)


def broadcast(
    tensors: Sequence[Any], base: str, root_rank: int, labels: Sequence[str] = ()
) -> List[Any]:
    return _run(_ops.hvd_tf_broadcast, _convert(tensors, base), base, labels, root_rank=root_rank)


def allgather(tensors: Sequence[Any], base: str, labels: Sequence[str] = ()) -> List[Any]:
    return _run(_ops.hvd_tf_allgather, _convert(tensors, base), base, labels)[0]


def query(what: str, name: Optional[str] = None) -> Any:
    return _ops.hvd_tf_query(what=what, name=name)


def _convert(values: Sequence[Any], base: str, reduction: Optional[int] = None) -> List[Any]:
    tensors = [tf.convert_to_tensor(value) for value in values]
    for tensor in tensors:
        problem = _dtype_problem(tensor.dtype.base_dtype.name, reduction)
        if problem:
            raise TypeError(f"{base!r}: {problem}" if base else problem)
    return tensors


@functools.lru_cache(maxsize=None)
def _dtype_problem(dtype: str, reduction: Optional[int]) -> Optional[str]:
    code = library.engine().hvdtf_dtype(dtype.encode())
    if code < 0:
        return f"A tensor of dtype {dtype} cannot be sent to other ranks."
    problem = reduction is not None and library.engine().hvdtf_check_reduction(code, reduction)
    return problem.decode() if problem else None


def _run(op: Any, tensors: List[Any], base: str, labels: Sequence[str], **attributes: Any) -> Any:
    attributes.update(labels=list(labels), origin=origin.here())
    if tf.executing_eagerly():
        # TensorFlow keeps a kernel for every set of attributes, so the name goes in as a tensor.
        return op(tensors, [tf.constant(base)] if base else [], key="", **attributes)
    counters = compat.loop_counters(v1.get_default_graph(), _ops.hvd_tf_iteration)
    name = "hvd_" + re.sub(r"[^A-Za-z0-9]+", "_", base[-200:]).strip("_")
    outputs = op(tensors, counters, key=keys.numbered(base), name=name, **attributes)
    compat.run_independently(tf.nest.flatten(outputs)[0].op)
    return outputs
