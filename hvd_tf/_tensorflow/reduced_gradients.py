"""Tells whether a gradient has been reduced already, so that an optimizer does not do it again.

The tensor that a reduction returns carries a mark. Scripts clip and scale it before applying it,
which gives a new tensor, so there are three ways to find out, from the most direct:

1. The tensor has the mark.
2. In a graph, its inputs lead back to marked tensors, or else to an ordinary backward pass.
3. Otherwise it is in doubt, if a reduced gradient of its variable has not been applied yet. The
   caller then compares it between the ranks: reduced gradients are equal, and local ones seldom.
"""

import collections
import re
from typing import Any, Deque, List, NamedTuple, Optional

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf

_MARK = "_hvd_tf_reduction"
_UNAPPLIED = "_hvd_tf_unapplied_reductions"
_MAX_UNAPPLIED = 16  # a plain optimizer never tells us that it has applied one
_BACKWARD_PASS = re.compile(r"(^|/)gradient_tape/|(^|/)gradients(_\d+)?/.*_grad(_\d+)?/")
_OPAQUE_OPS = re.compile(r"(Stateful)?PartitionedCall|(Stateless)?(If|While|Case)|.*PyFunc.*")


class Reduction:
    """How one gradient was reduced. A script's own allreduce knows no variable or process set."""

    def __init__(self, set_id: Optional[int], counted_as: Any) -> None:
        self.set_id = set_id  # None if the gradient may differ between ranks, as a local one does
        self.counted_as = counted_as  # the backward pass, if an optimizer has accumulated it
        self.is_traced = not tf.executing_eagerly()  # then it stands for every run of its graph
        self.unapplied: Optional[Deque[Reduction]] = None  # those of the same variable

    def note_applied(self) -> None:
        if self.unapplied and self in self.unapplied:
            self.unapplied.remove(self)


class Origin(NamedTuple):
    """The reductions that a gradient may come from, oldest first. A local gradient has none."""

    candidates: List[Reduction]
    is_certain: bool
    is_in_same_graph: bool = False


def mark(
    grad: Any, source: Any = None, set_id: Optional[int] = None, counted_as: Any = None
) -> None:
    """Notes that ``grad``, the gradient of ``source``, needs no further reduction."""
    reduction = Reduction(set_id, counted_as)
    setattr(values_of(grad), _MARK, reduction)
    if compat.is_variable(source):
        reduction.unapplied = _unapplied(source)
        reduction.unapplied.append(reduction)


def mark_of(grad: Any) -> Optional[Reduction]:
    return getattr(values_of(grad), _MARK, None)


def origin_of(grad: Any, variable: Any) -> Origin:
    marked = mark_of(grad)
    if marked:
        return Origin([marked], is_certain=True)
    unapplied, values = _unapplied(variable), values_of(grad)
    if hasattr(values, "numpy") or not tf.is_tensor(values):  # eager values have no history
        return Origin(list(unapplied), is_certain=False)
    inputs = _trace_back(values)
    reductions = [
        reduction
        for tensor, reduction in zip(inputs.marked, map(mark_of, inputs.marked))
        if reduction
        and (
            reduction.unapplied is unapplied
            or (reduction.unapplied is None and tensor.shape.is_compatible_with(values.shape))
        )
    ]
    if reductions:
        is_certain = not (inputs.has_backward_pass or inputs.has_unknown)
        return Origin(reductions, is_certain, is_in_same_graph=True)
    if inputs.has_backward_pass or not (inputs.has_unknown or inputs.marked):
        return Origin([], is_certain=True)
    return Origin(list(unapplied), is_certain=False)


class _Inputs(NamedTuple):
    """What a tensor of a graph is computed from, apart from constants and scalar variables."""

    marked: List[Any]
    has_backward_pass: bool
    has_unknown: bool  # an argument, a variable or a function's result, which may be any gradient


def _trace_back(start: Any) -> _Inputs:
    marked, has_backward_pass, has_unknown = [], False, False
    stack, seen = [start], {id(start)}
    while stack:
        tensor = stack.pop()
        op = tensor.op
        if hasattr(tensor, _MARK):
            marked.append(tensor)
        elif _BACKWARD_PASS.search(op.name):
            has_backward_pass = True
        elif op.type == "ReadVariableOp":  # a scalar is taken for a loss scale or a clipping limit
            has_unknown |= tensor.shape.ndims != 0 or start.shape.ndims == 0
        elif _OPAQUE_OPS.fullmatch(op.type) or (op.type != "Const" and not len(op.inputs)):
            has_unknown = True
        else:
            earlier = [each for each in op.inputs if id(each) not in seen]
            seen.update(map(id, earlier))
            stack += earlier
    return _Inputs(marked, has_backward_pass, has_unknown)


def values_of(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def _unapplied(variable: Any) -> Deque[Reduction]:
    """Kept on the variable, so that it goes when the variable does."""
    attributes = getattr(compat.backing(variable), "__dict__", {})
    return attributes.setdefault(_UNAPPLIED, collections.deque(maxlen=_MAX_UNAPPLIED))
