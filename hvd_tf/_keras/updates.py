"""Applies the sums of ``backward_passes_per_step`` as one update of a Keras optimizer."""

import collections
from typing import Any, Callable, Dict, List, Sequence, Set, Tuple

from hvd_tf._keras.accumulation import Pass, id_of_variable
from hvd_tf._keras.compat import keras_of, optimizers
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training import accumulation, assertions
from hvd_tf._tensorflow.training.accumulation import after

Update = Callable[[List[Any]], Any]

# A graph holds the update once for each choice of groups of weights to leave out.
_MAX_GROUPS = 3
_UNEVEN_USE = (
    "The passes of this update used only some of the weights that its last pass has no gradient "
    "for, and that pass was traced without knowing which. Give the tape "
    "unconnected_gradients=tf.UnconnectedGradients.ZERO, or run the passes eagerly."
)


class UpdateCounter:
    """Lets the rule count updates, while ``optimizer.iterations`` counts passes.

    Between updates the count follows from ``iterations`` alone, so that saving, restoring and
    broadcasting need nothing more.
    """

    def __init__(self, optimizer: Any, passes: int) -> None:
        self._passes = passes
        self._iterations = optimizers.iterations_of(optimizer)
        zeros = keras_of(optimizer).zeros
        self._unfinished = zeros("passes_of_unfinished_updates", [], self._iterations.dtype)
        self._updates = zeros("updates", [], self._iterations.dtype)
        accumulation.track(self)

    def variables(self) -> List[Any]:
        return [self._unfinished]

    def count_pass(self) -> Any:
        """For a pass that completes no update."""
        return _done([self._iterations.assign_add(1), self._unfinished.assign_add(1)])

    def run(self, optimizer: Any, update: Update, grads: List[Any]) -> Any:
        earlier = self._passes - 1
        finished = self._iterations.read_value() - self._unfinished.read_value()
        before = tf.maximum(finished // self._passes, 0)
        start = self._updates.assign(before)
        with after([start]), optimizers.counting_by(optimizer, self._updates):
            step = update(grads)
        with after([] if step is None else [step]):
            # A loss scaler may not count an update that it skips. Then none of its passes count.
            is_counted = self._updates.read_value() - before
            change = is_counted * self._passes - earlier
            writes = [self._iterations.assign_add(change), self._unfinished.assign_sub(earlier)]
        return _done(writes)


def update_on_last_pass(
    passes: Sequence[Pass],
    grads: List[Any],
    sources: List[Any],
    update: Update,
    otherwise: Callable[[], Any],
) -> Any:
    """A variable that no pass used is left out: with zeros, momentum would move it."""

    def update_without(skipped: Set[int], groups: List[Tuple[Set[int], Any]]) -> Any:
        if not groups:
            kept = [None if i in skipped else grad for i, grad in enumerate(grads)]
            return _done([update(kept) if any(x is not None for x in kept) else otherwise()])
        (members, is_used), *rest = groups
        return tf_compat.cond(
            is_used,
            lambda: update_without(skipped, rest),
            lambda: update_without(skipped | members, rest),
        )

    def last_pass() -> Any:
        optional = _optional(passes, grads, sources)
        if tf.executing_eagerly():
            return update_without({i for i, (_, used) in optional.items() if not used}, [])
        return update_without(set(), _grouped(optional))

    return tf_compat.cond(tf.reduce_any([each.is_last for each in passes]), last_pass, otherwise)


def _optional(
    passes: Sequence[Pass], grads: List[Any], sources: List[Any]
) -> Dict[int, Tuple[Any, Any]]:
    """For each gradient that the last pass lacks, its group, and whether any pass had it."""
    found = {}
    ids = {id_of_variable(x): i for i, x in enumerate(sources) if grads[i] is not None}
    for number, (accumulator, _, uses, unused) in enumerate(passes):
        for key in sorted(unused & ids.keys(), key=accumulator.places.__getitem__):
            found[ids[key]] = (number, accumulator.groups[key]), uses[accumulator.places[key]] > 0
    return found


def _grouped(optional: Dict[int, Tuple[Any, Any]]) -> List[Tuple[Set[int], Any]]:
    """The indices that a graph leaves out together, each with whether they were used."""
    numbers: Dict[Any, int] = {}
    members = collections.defaultdict(list)
    for i, (group, _) in optional.items():
        members[numbers.setdefault(group, min(len(numbers), _MAX_GROUPS - 1))].append(i)
    groups = []
    for indices in members.values():
        are_used = [optional[i][1] for i in indices]
        is_used = tf.reduce_any(are_used)
        is_uneven = is_used & ~tf.reduce_all(are_used)
        groups.append((set(indices), assertions.passed_on(is_used, is_uneven, _UNEVEN_USE)))
    return groups


def _done(actions: List[Any]) -> Any:
    """Gives all branches of a cond the same type of result."""
    with after([each for each in actions if each is not None]):
        return tf.identity(True)
