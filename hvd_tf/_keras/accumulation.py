"""``backward_passes_per_step`` for Keras, where one optimizer serves eager and traced steps."""

import warnings
from typing import Any, Callable, Dict, List, NamedTuple, Sequence, Set, Tuple

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import compat
from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training.accumulation import Accumulator, Reduce


class Pass(NamedTuple):
    """One backward pass that an accumulator has counted."""

    accumulator: "KerasAccumulator"
    is_last: Any  # a tensor: whether it completes an update
    # The ids of variables that this pass did not use. Their sums are zero if no earlier one did.
    unused: Set[int]


def id_of_variable(variable: Any) -> int:
    """The same for one of Keras 3's variables and for TensorFlow's behind it."""
    return id(tf_compat.backing(variable))


class KerasAccumulator(Accumulator):
    """Counts the passes of one list of variables, of which each pass may use only some."""

    def __init__(self, options: ReductionOptions, sources: Sequence[Any]) -> None:
        super().__init__(options)
        # Holding the variables also keeps their ids from being used again.
        self._sources: Dict[int, Any] = {id_of_variable(each): each for each in sources}
        self._with_sums: Set[int] = set()
        self._left_out_of_graphs: Set[int] = set()

    def add_pass(
        self, grads: Sequence[Any], sources: Sequence[Any], reduce: Reduce
    ) -> Tuple[List[Any], Pass]:
        ids = list(map(id_of_variable, sources))
        used = {key for key, grad in zip(ids, grads) if grad is not None}
        self._note_use(used)
        # The sum of a variable that only earlier passes used belongs in this update too.
        unused = self._with_sums - used
        grads = [
            tf.zeros(source.shape, source.dtype) if key in unused else grad
            for grad, source, key in zip(grads, sources, ids)
        ]
        results = self.add(grads, [self._sources[key] for key in ids], reduce)
        return results, Pass(self, self.is_last_pass(results), unused)

    def _note_use(self, used: Set[int]) -> None:
        late = used & self._left_out_of_graphs
        if late:
            example = next(x for key, x in self._sources.items() if key in late)
            warnings.warn(
                f"{tf_compat.variable_path(example)!r} has a gradient in this step, but none in a "
                "step that was traced earlier. An update that ends with that earlier step leaves "
                "it for a later update. If one update mixes both steps, pass "
                "unconnected_gradients=tf.UnconnectedGradients.ZERO to the tape.",
                stacklevel=2,
            )
        self._with_sums |= used
        self._left_out_of_graphs -= used
        if not tf.executing_eagerly():
            self._left_out_of_graphs |= self._sources.keys() - self._with_sums

    def _meanwhile(self, grad: Any) -> Any:
        return tf.zeros_like(grad)  # the same on all ranks, as reduced gradients are

    def _zeros(self, name: str, shape: Any, dtype: Any) -> Any:
        return compat.zeros(f"accumulated_{name}", shape, dtype)


def update_on_last_pass(
    optimizer: Any,
    passes: Sequence[Pass],
    grads: List[Any],
    sources: List[Any],
    update: Callable[[List[Any]], Any],
) -> Any:
    """Other passes only advance ``iterations``, by which schedules and callbacks count batches."""
    unused = set().union(*(each.unused for each in passes))
    optional = {
        i
        for i, source in enumerate(sources)
        if grads[i] is not None and id_of_variable(source) in unused
    }

    def update_without(skipped: Any) -> Any:
        return _true_after(update([None if i in skipped else g for i, g in enumerate(grads)]))

    def last_pass() -> Any:
        # A variable that no pass used must not be stepped with zeros: momentum would move it.
        is_empty = {i: tf.equal(tf.math.count_nonzero(grads[i]), 0) for i in sorted(optional)}
        if tf.executing_eagerly() or not optional:
            return update_without({i for i in optional if is_empty[i]})
        are_all_empty = tf.reduce_all(list(is_empty.values()))
        return tf_compat.cond(
            are_all_empty, lambda: update_without(optional), lambda: update_without(())
        )

    optimizers.build(optimizer, sources)  # a branch of a cond cannot make variables
    return tf_compat.cond(
        tf.reduce_any([each.is_last for each in passes]),
        last_pass,
        lambda: _true_after(optimizers.count_step(optimizer)),
    )


def _true_after(action: Any) -> Any:
    """Gives all branches of a cond the same type of result."""
    with tf.control_dependencies([] if action is None else [action]):
        return tf.identity(True)
