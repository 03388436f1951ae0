"""Answers whether a gradient has been reduced, and over which process set.

Each reduction marks the tensors that it returns. Scripts clip and scale those before they apply
them, which gives new tensors, so ``origin_of`` has three ways to answer, from the most direct:

1. The tensor has a mark.
2. In a graph, its inputs lead back to marks, or else to an ordinary backward pass.
3. It has no history, as an eager tensor or a function's argument. The answer is then uncertain,
   and lists the reduced gradients of its variable that the script got and has not applied.
"""

import collections
import itertools
import re
import threading
from typing import Any, Deque, Dict, List, NamedTuple, Optional, Tuple

from hvd_tf._core import job
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf

_MARK = "_hvd_tf_reduction"
_UNAPPLIED = "_hvd_tf_unapplied_reductions"
_MAX_UNAPPLIED = 16  # a plain optimizer never tells us that it has applied one
# The name scopes in which a tape and tf.gradients build their ops.
_BACKWARD_PASS = re.compile(r"(^|/)gradient_tape/|(^|/)gradients(_\d+)?/.*_grad(_\d+)?/")
# Ops that may hold a reduction, or a backward pass, without showing it.
_OPAQUE_OPS = re.compile(
    r"(Stateful)?PartitionedCall|(Stateless)?(If|While|Case)|.*PyFunc.*|HvdTf.*|Collective.*"
)


class Reduction:
    """The mark on a tensor that needs no further reduction over ``process_set``.

    Without a set, it is the gradient of a variable that the script has registered as local.
    """

    def __init__(self, process_set: Optional[ProcessSet], variable: Any, counted_as: Any) -> None:
        self.process_set = process_set
        self.counted_as = counted_as  # the backward pass, if an optimizer has accumulated it
        self.is_traced = not tf.executing_eagerly()  # then it stands for every run of its graph
        # The list of its variable. The script's own allreduce knows no variable.
        self.unapplied = _unapplied(variable) if compat.is_variable(variable) else None

    def covers(self, process_set: ProcessSet) -> bool:
        """Whether all ranks of that set took part."""
        return self.process_set is not None and _includes(self.process_set, process_set)

    def is_of(self, variable: Any) -> bool:
        return self.unapplied is _unapplied(variable)

    def note_applied(self) -> None:
        if self.unapplied and self in self.unapplied:
            self.unapplied.remove(self)


class Origin(NamedTuple):
    """The reductions that a gradient may come from, oldest first."""

    reductions: List[Reduction]
    is_certain: bool  # whether it comes from all of them, and from no other gradient
    is_in_graph: bool = False  # whether its inputs lead to them
    has_backward_pass: bool = False  # whether its inputs lead to this rank's own gradient


def mark(
    grad: Any, process_set: Optional[ProcessSet], variable: Any = None, counted_as: Any = None
) -> Reduction:
    reduction = Reduction(process_set, variable, counted_as)
    setattr(values_of(grad), _MARK, reduction)
    return reduction


def hand_out(
    grad: Any, process_set: Optional[ProcessSet], variable: Any, counted_as: Any = None
) -> None:
    """Marks a gradient that goes to the script, which may change it before it applies it."""
    reduction = mark(grad, process_set, variable, counted_as)
    if reduction.unapplied is not None:
        reduction.unapplied.append(reduction)


def mark_of(grad: Any) -> Optional[Reduction]:
    return getattr(values_of(grad), _MARK, None)


def origin_of(grad: Any, variable: Any) -> Origin:
    marked = mark_of(grad)
    if marked:
        return Origin([marked], is_certain=True)
    unapplied = _unapplied(variable)
    if not compat.is_symbolic(values_of(grad)):
        return Origin(list(unapplied), is_certain=False)
    marks, has_backward_pass, has_unknown = _trace_back(values_of(grad))
    own = [each for each in marks if each.is_of(variable) or each.unapplied is None]
    # Another variable's gradient may be applied to this one, as to a master copy of the weights.
    marks = own if own or has_backward_pass else marks
    if marks:
        is_certain = not (has_backward_pass or has_unknown)
        return Origin(marks, is_certain, True, has_backward_pass)
    if has_backward_pass or not has_unknown:
        return Origin([], is_certain=True, has_backward_pass=has_backward_pass)
    return Origin(list(unapplied), is_certain=False)


def _trace_back(start: Any) -> Tuple[List[Reduction], bool, bool]:
    """The marks behind a tensor, whether a backward pass is, and whether anything unknown is."""
    marks, has_backward_pass, has_unknown = [], False, False
    is_scalar = start.shape.ndims == 0
    stack, seen = [(start, False)], set()
    while stack:
        tensor, is_hidden = stack.pop()  # hidden: on the far side of an opaque op
        # A scalar, such as a norm or a loss scale, is only a factor in a larger gradient.
        if (id(tensor), is_hidden) in seen or (tensor.shape.ndims == 0 and not is_scalar):
            continue
        seen.add((id(tensor), is_hidden))
        marked = mark_of(tensor)
        if marked:
            marks.append(marked)
        elif not compat.is_symbolic(tensor) or tensor.op.type == "ReadVariableOp":
            has_unknown = True
        elif _BACKWARD_PASS.search(tensor.op.name):
            has_backward_pass |= not is_hidden
        elif tensor.op.inputs:
            is_opaque = bool(_OPAQUE_OPS.fullmatch(tensor.op.type))
            has_unknown |= is_opaque
            stack += [(each, is_hidden or is_opaque) for each in tensor.op.inputs]
        elif compat.captured_by(tensor) is not None:
            stack.append((compat.captured_by(tensor), is_hidden))
        else:
            has_unknown |= tensor.op.type != "Const"
    return marks, has_backward_pass, has_unknown


class _ScriptReductions(threading.local):
    """When this thread last reduced a tensor of each kind. Ranks' threads do so in one order."""

    def __init__(self) -> None:
        self.topology: Any = None
        # By the process set, the number of bits in the tensor's size, and whether it was traced.
        self.latest: Dict[Tuple[ProcessSet, int, bool], int] = {}

    def of_this_job(self) -> Dict[Tuple[ProcessSet, int, bool], int]:
        if self.topology is not job.current():  # a new elastic worker has no earlier ones either
            self.topology, self.latest = job.current(), {}
        return self.latest


_by_script = _ScriptReductions()
# Counts events, so that a caller can ask what the script has reduced since one of its own.
next_event = itertools.count(1).__next__


def mark_for_script(result: Any, process_set: ProcessSet) -> None:
    """Marks the result of the script's own allreduce, which may be any variable's gradient."""
    is_traced = mark(result, process_set).is_traced
    size = values_of(result).shape.num_elements()
    bits = 64 if size is None else size.bit_length()
    _by_script.of_this_job()[process_set, bits, is_traced] = next_event()


def may_be_from_script(
    grad: Any, variable: Any, process_set: ProcessSet, since: int, traced_since: int
) -> bool:
    """Whether the script has reduced a large enough tensor over all these ranks, after an event.

    The answer is the same on all of them. A traced reduction may run again at any time.
    """
    shape = tf.TensorShape(variable.shape)
    size = (shape[1:] if isinstance(grad, tf.IndexedSlices) else shape).num_elements() or 0
    return any(
        event > (traced_since if is_traced else since)
        for (over, bits, is_traced), event in _by_script.of_this_job().items()
        if bits >= size.bit_length() and _includes(over, process_set)
    )


def _includes(outer: ProcessSet, inner: ProcessSet) -> bool:
    if outer is inner or outer is global_process_set:
        return True
    return set(inner.ranks) <= set(outer.ranks or ())


def values_of(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def _unapplied(variable: Any) -> Deque[Reduction]:
    """Kept on the variable, so that it goes when the variable does."""
    attributes = vars(compat.backing(variable))
    return attributes.setdefault(_UNAPPLIED, collections.deque(maxlen=_MAX_UNAPPLIED))
