"""The ops of the sharded optimizer. The headers ``shim/share*.h`` describe them."""

import uuid
from typing import Any, Callable, List, Sequence

from hvd_tf._core import reductions
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import build, keys, raw, reducer

_ops = build.ops()


def reduce(
    how: reducer.Reducer,
    tensors: Sequence[Any],
    base: str,
    set_id: int,
    labels: Sequence[str],
    whole: Any,
) -> List[Any]:
    """Unless the int32 ``whole`` is set, only this rank's share of each result is valid."""
    if how.compression not in (Compression.none, Compression.fp16, Compression.bf16):
        return how.reduce(tensors, base, set_id, labels)  # it may mix elements
    reducer.has_been_used = True
    options = dict(reduction=how.op, prescale=how.prescale, postscale=how.postscale, whole=whole)
    wire = getattr(how.compression, "wire", "")
    with reducer.placed_on(how.device_dense):
        return raw.run("reduce_shares", base, set_id, labels, tensors=tensors, wire=wire, **options)


class Demand:
    """Finds out at run time whether a v1 graph uses some tensors, on any rank.

    The graph cannot tell when it is built: rank 0 alone may fetch a summary of a gradient.
    """

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex

    def watched(self, tensors: Sequence[Any]) -> List[Any]:
        with tf.control_dependencies([_ops.hvd_tf_demand(self._token, demands=True)]):
            return [tf.identity(each, name="sharded_gradient") for each in tensors]

    def on_any_rank(self, base: str, set_id: int) -> Any:
        with tf.device("/cpu:0"):
            here = [_ops.hvd_tf_demand(self._token, demands=False)]
            return raw.run("allreduce", base, set_id, tensors=here, reduction=reductions.Max)[0]


def share_memory(
    store: Any, weight: Any, slots: Sequence[Any], key: keys.VariableKey, set_id: int, token: str
) -> Any:
    """Returns an int64 that is 1 if the ranks cannot split this update, and otherwise 0."""
    return raw.run(
        "share_memory",
        key.base,
        set_id,
        [key.path],
        store=store.handle,
        values=[] if hasattr(weight, "handle") else [weight.read_value()],
        variables=_handles([weight, *slots]),
        dtype=store.dtype,
        rows=len(slots),
        elements=weight.shape.num_elements(),
        token=token,
    )


def update(
    grad: Any,
    weight: Any,
    slots: Sequence[Any],
    store: Any,
    shares: Sequence[Any],
    set_id: int,
    whole: Any,
    rule: Callable[[Any], Any],
) -> Any:
    """Calls ``rule`` with this rank's share of the gradient. Returns the weight's own memory."""
    is_resource = hasattr(weight, "handle")
    open_shares = _ops.hvd_tf_open_shares if is_resource else _ops.hvd_tf_open_ref_shares
    helpers = _handles(shares)
    grad_share, memories = open_shares(
        weight.handle if is_resource else weight,
        grad,
        whole,
        store.handle,
        _handles(slots),
        helpers,
        set_id,
    )
    with tf.control_dependencies([grad_share]):
        step = rule(grad_share)
    with tf.control_dependencies([] if step is None else [step]):
        return _ops.hvd_tf_close_shares(memories, whole, helpers, set_id)


def gather(
    memory: Any, variables: Sequence[Any], key: keys.VariableKey, set_id: int, skip: Any
) -> Any:
    """In place, unless the int32 ``skip`` is set. A function's later uses of ``variables`` wait."""
    arguments = dict(weights=[memory], whole=skip, variables=_handles(variables))
    return raw.run("gather_shares", key.base, set_id, [key.path], **arguments)[0]


def _handles(variables: Sequence[Any]) -> List[Any]:
    """Reference variables have none."""
    return [each.handle for each in variables if hasattr(each, "handle")]
