"""Finds which accumulator counts the passes of the gradients that an optimizer is to apply.

Each ``compute_gradients`` has an accumulator of its own, and several may serve one variable.
Scripts clip and scale gradients before applying them, so the way back leads through the graph.
"""

import warnings
from typing import Any, List, NamedTuple, Sequence, Set, Tuple

from hvd_tf._core import job
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import call_site, dependencies, reducer
from hvd_tf._tensorflow.reduced_gradients import values_of
from hvd_tf._tensorflow.training.accumulation import Accumulator, after
from hvd_tf._tensorflow.training.exchange import GradientExchange

_OUT_OF_STEP = (
    "apply_gradients got gradients from several calls of compute_gradients that have run a "
    "different number of passes, so only some are reduced. Give each loss an optimizer of its own, "
    "and apply its gradients with that one."
)
_SHARED_COUNT = (
    "The gradients given to apply_gradients at {} share their count of passes with those of an "
    "earlier apply_gradients. Always run the two ops together, or updates are lost. To run them "
    "apart, call compute_gradients once for each."
)


class _Call(NamedTuple):
    """One ``compute_gradients``."""

    accumulator: Accumulator
    optimizer: Any
    output_ops: Set[Any]
    variable_ids: Set[int]
    applied: List[Set[int]]  # the ids of the variables of each ``apply_gradients`` so far


def record(
    accumulator: Accumulator, optimizer: Any, grads: Sequence[Any], sources: Sequence[Any]
) -> None:
    pairs = [(grad, source) for grad, source in zip(grads, sources) if grad is not None]
    ops, ids = {grad.op for grad, _ in pairs}, {id(source) for _, source in pairs}
    _calls().append(_Call(accumulator, optimizer, ops, ids, []))


def is_last_pass(optimizer: Any, pairs: Sequence[Tuple[Any, Any]]) -> Any:
    """A tensor that says whether to apply these gradients, or None if they are not accumulated."""
    if tf.executing_eagerly() or not _calls():
        return None
    pairs = [(grad, source) for grad, source in pairs if grad is not None]
    grads = [tf.convert_to_tensor(getattr(grad, "values", grad)) for grad, _ in pairs]
    ids = {id(source) for _, source in pairs}
    origins, is_computed_here = _trace(grads)
    if not (origins or is_computed_here):  # fed, so computed in an earlier run
        origins = [c for c in _calls() if c.optimizer is optimizer and c.variable_ids & ids]
    for call in origins:
        if any(ids.isdisjoint(earlier) for earlier in call.applied):
            warnings.warn(_SHARED_COUNT.format(call_site.here()), stacklevel=3)
        call.applied.append(ids)
    flags = [call.accumulator.is_last_pass(grads) for call in origins]
    if len(flags) < 2:
        return flags[0] if flags else None
    with after([tf.Assert(tf.reduce_all(tf.equal(flags, flags[0])), [_OUT_OF_STEP])]):
        return tf.identity(flags[0])


def _trace(grads: Sequence[Any]) -> Tuple[List[_Call], bool]:
    """The calls that the gradients come from, and whether any other backward pass feeds them."""
    ends = {op for call in _calls() for op in call.output_ops}
    seen = {grad.op for grad in grads}
    stack = list(seen - ends)
    while stack:
        earlier = set(compat.data_inputs(stack.pop())) - seen
        seen |= earlier
        stack += earlier - ends
    origins = [call for call in _calls() if call.output_ops & seen]
    return origins, any(dependencies.GRADIENT_SCOPE.search(op.name) for op in seen)


def _calls() -> List[_Call]:
    """Kept on the graph: a weak table would never let go of a graph that its values refer to."""
    graph = compat.outermost_graph(v1.get_default_graph())
    if not hasattr(graph, "_hvd_tf_accumulating_calls"):
        graph._hvd_tf_accumulating_calls = []
    return graph._hvd_tf_accumulating_calls


class UnreducedGradients:
    """Warns once if an optimizer is to apply gradients that no rank has reduced."""

    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange, self._has_warned = exchange, False

    def check(self, pairs: List[Tuple[Any, Any]]) -> None:
        exchange = self._exchange
        grads = [values_of(g) for g, var in pairs if g is not None and not exchange.is_local(var)]
        if self._has_warned or not (grads and job.is_initialized() and exchange.has_peers()):
            return
        # Only a v1 graph shows the whole way that a gradient has come.
        if tf.executing_eagerly() or compat.function_name(v1.get_default_graph()):
            self._has_warned = not reducer.has_been_used
        else:
            self._has_warned = dependencies.are_unreduced(list(map(tf.convert_to_tensor, grads)))
        if self._has_warned:
            warnings.warn(
                f"The gradients given to apply_gradients at {call_site.here()} were never reduced, "
                "so each rank trains a model of its own. Get them from this optimizer's "
                "compute_gradients, not from tf.gradients or a plain tape.",
                stacklevel=3,
            )
