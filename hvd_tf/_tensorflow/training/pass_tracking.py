"""What a v1 optimizer asks about the gradients that it is to apply.

Each ``compute_gradients`` has an accumulator of its own, and several may serve one variable.
"""

import warnings
from typing import Any, List, NamedTuple, Sequence, Set, Tuple

from hvd_tf._core import job
from hvd_tf._core.process_sets import id_of
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import call_site
from hvd_tf._tensorflow.reduced_gradients import values_of
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training import assertions, fingerprints
from hvd_tf._tensorflow.training.accumulation import Accumulator
from hvd_tf._tensorflow.training.exchange import GradientExchange

Pairs = List[Tuple[Any, Any]]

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
_UNREDUCED = (
    "The gradients given to apply_gradients at {}, such as that of {!r}, were never reduced over "
    "this optimizer's ranks, so each rank would train a model of its own. Get them from this "
    "optimizer's compute_gradients, not from tf.gradients or a plain tape. If each rank has its "
    "own copy of a variable, give it to register_local_var."
)


class _Call(NamedTuple):
    """One ``compute_gradients``."""

    accumulator: Accumulator
    optimizer: Any
    applied: List[Set[int]]  # the ids of the variables of each ``apply_gradients`` so far


def record(
    accumulator: Accumulator, optimizer: Any, grads: Sequence[Any], sources: Sequence[Any]
) -> None:
    call = _Call(accumulator, optimizer, [])
    for grad, source in zip(grads, sources):
        if grad is not None:
            reduced_gradients.hand_out(grad, accumulator.options.process_set, source, call)


def is_last_pass(optimizer: Any, pairs: Sequence[Tuple[Any, Any]]) -> Any:
    """A tensor that says whether to apply these gradients, or None if they are not accumulated."""
    if tf.executing_eagerly():
        return None
    pairs = [(grad, source) for grad, source in pairs if grad is not None]
    found = {id(call): call for pair in pairs for call in _calls_behind(optimizer, *pair)}
    if not found:
        return None
    ids = {id(source) for _, source in pairs}
    for call in found.values():
        if any(ids.isdisjoint(earlier) for earlier in call.applied):
            warnings.warn(_SHARED_COUNT.format(call_site.here()), stacklevel=3)
        call.applied.append(ids)
    grads = [tf.convert_to_tensor(values_of(grad)) for grad, _ in pairs]
    first, *others = (call.accumulator.is_last_pass(grads) for call in found.values())
    if not others:
        return first
    return assertions.passed_on(first, tf.reduce_any(tf.not_equal(others, first)), _OUT_OF_STEP)


def _calls_behind(optimizer: Any, grad: Any, source: Any) -> List[_Call]:
    origin = reduced_gradients.origin_of(grad, source)
    calls = [each.counted_as for each in origin.reductions if isinstance(each.counted_as, _Call)]
    if origin.is_certain or origin.is_in_graph:
        return calls
    return [call for call in calls if call.optimizer is optimizer]  # fed, from an earlier run


class UnreducedGradients:
    """Refuses gradients that would make the replicas differ."""

    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange, self._made_at = exchange, reduced_gradients.next_event()

    def check(self, pairs: Pairs) -> None:
        """Warns once of what ``checked`` refuses."""
        try:
            if not hasattr(self, "_has_warned"):
                self.checked(pairs)
        except ValueError as error:
            self._has_warned = True
            warnings.warn(str(error), stacklevel=3)

    def checked(self, pairs: Pairs) -> Pairs:
        """Raises ValueError, or returns the pairs to apply, which may check as the step runs."""
        exchange = self._exchange
        if not (job.is_initialized() and exchange.reduces_gradients()):
            return pairs
        unknown = [i for i, pair in enumerate(pairs) if self._is_unknown(*pair)]
        if not unknown:
            return pairs
        # The script may have reduced these outside TensorFlow.
        grads, name = [pairs[i][0] for i in unknown], compat.variable_path(pairs[unknown[0]][1])
        base = f"{exchange.prefix()}fingerprints of {len(grads)} gradients"
        same = fingerprints.are_same_on_all_ranks(grads, base, id_of(exchange.options.process_set))
        message = _UNREDUCED.format(call_site.here(), name)
        checked = dict(zip(unknown, assertions.passed_on(grads, ~tf.reduce_all(same), message)))
        return [(checked.get(i, grad), source) for i, (grad, source) in enumerate(pairs)]

    def _is_unknown(self, grad: Any, source: Any) -> bool:
        """Whether only a comparison between the ranks can tell. Raises if it is known to be bad."""
        exchange, process_set = self._exchange, self._exchange.options.process_set
        if grad is None or parts.of(source):  # a table's update checks each row
            return False
        origin = reduced_gradients.origin_of(grad, source)
        exchange.adopt_local(source, origin)
        if exchange.is_local(source) or any(x.covers(process_set) for x in origin.reductions):
            return False
        if origin.has_backward_pass or (origin.is_certain and origin.reductions):
            raise ValueError(_UNREDUCED.format(call_site.here(), compat.variable_path(source)))
        if origin.is_certain or exchange.has_reduced:  # a constant, or one that is fed back
            return False
        since = self._made_at
        return not reduced_gradients.may_be_from_script(grad, source, process_set, since, since)
