"""``backward_passes_per_step`` for Keras, where one optimizer serves eager and traced steps."""

from typing import Any, Dict, List, NamedTuple, Sequence, Set, Tuple

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import id_of
from hvd_tf._keras.compat import Keras
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import allreduce, keys
from hvd_tf._tensorflow.tables import gradients, parts
from hvd_tf._tensorflow.training import sums
from hvd_tf._tensorflow.training.accumulation import Accumulator, Reduce, after
from hvd_tf._tensorflow.training.exchange import GradientExchange


class Pass(NamedTuple):
    """One backward pass that an accumulator has counted."""

    accumulator: "KerasAccumulator"
    is_last: Any  # a tensor: whether it completes an update
    uses: Any  # on a last pass, a vector: positive for each variable that any pass or rank used
    unused: Set[int]  # the ids of the variables that this pass did not use, and has zeros for


def id_of_variable(variable: Any) -> int:
    """The same for one of Keras 3's variables and for TensorFlow's behind it."""
    return id(tf_compat.backing(variable))


class KerasAccumulator(Accumulator):
    """Counts the passes of one list of variables, of which each pass may use only some."""

    def __init__(
        self,
        keras: Keras,
        exchange: GradientExchange,
        sources: Sequence[Any],
        names: Sequence[keys.VariableKey],
    ) -> None:
        self._keras = keras
        super().__init__(exchange.options)
        self._exchange = exchange
        # In one order on all ranks. Holding the variables keeps their ids from being used again.
        order = sorted(range(len(sources)), key=names.__getitem__)
        self._sources: Dict[int, Any] = {id_of_variable(sources[i]): sources[i] for i in order}
        self.places = {key: place for place, key in enumerate(self._sources)}  # in ``Pass.uses``
        # Variables have the same number here if each pass so far used all or none of them.
        self.groups = dict.fromkeys(self._sources, 0)
        self._ever_used: Set[int] = set()
        self._ever_unused: Set[int] = set()
        # Of the latest pass that ``compute_gradients`` has handed to the script.
        self._latest_uses = self._zeros("uses", [len(self._sources)], tf.float32)
        self._is_unapplied = self._zeros("is_unapplied", [], tf.bool)

    def add_pass(
        self, grads: Sequence[Any], sources: Sequence[Any], reduce: Reduce
    ) -> Tuple[List[Any], Pass]:
        ids = list(map(id_of_variable, sources))
        used = {key for key, grad in zip(ids, grads) if grad is not None}
        self._note_use(used)
        # The sum of a variable that only other passes use belongs in this update too. A graph may
        # run after passes that have not been traced yet.
        others = self._ever_used if tf.executing_eagerly() else self._sources.keys()
        unused = {key for key in others - used if _has_fixed_shape(self._sources[key])}
        self._ever_unused |= unused
        grads = [
            self._no_gradient(self._sources[key]) if key in unused else grad
            for grad, key in zip(grads, ids)
        ]
        # Which variables were used is summed over passes and ranks, as one more gradient.
        *results, uses = self.add(
            [*grads, tf.constant([float(key in used) for key in self._sources])],
            [*(self._sources[key] for key in ids), self._latest_uses],
            lambda totals, of: [*reduce(totals[:-1], of[:-1]), self._on_any_rank(totals[-1])],
        )
        return results, Pass(self, self.is_last_pass([uses]), uses, unused)

    def _no_gradient(self, source: Any) -> Any:
        if parts.of(source) or isinstance(self._sums.get(id(source)), sums.Rows):
            return sums.no_rows(source)
        return tf.zeros(source.shape, source.dtype)

    def _note_use(self, used: Set[int]) -> None:
        self._ever_used |= used
        numbers: Dict[Tuple[int, bool], int] = {}
        for key, group in self.groups.items():
            self.groups[key] = numbers.setdefault((group, key in used), len(numbers))

    def _on_any_rank(self, uses: Any) -> Any:
        is_local = list(map(self._exchange.is_local, self._sources.values()))
        if not self._exchange.reduces_gradients() or all(is_local):
            return uses
        shared = [place for place, local in enumerate(is_local) if not local]
        base = f"{self._exchange.prefix()}uses of {len(shared)} variables"
        set_id = id_of(self.options.process_set)
        (counts,) = allreduce.by_key([tf.gather(uses, shared)], base, set_id, reductions.Sum)
        return uses + tf.scatter_nd([[place] for place in shared], counts, [len(is_local)])

    def hand_out(self, counted: Pass, grads: Sequence[Any]) -> List[Any]:
        """Stores the pass, for a script that applies its gradients in another function."""
        writes = [self._latest_uses.assign(counted.uses), self._is_unapplied.assign(True)]
        with after(writes):
            return list(map(sums.identity, grads))

    def latest(self, grads: Sequence[Any]) -> Tuple[Pass, Any]:
        """The pass that was handed out last, and a tensor: whether it is still to be applied."""
        with after(list(grads)):
            uses, is_unapplied = self._latest_uses.read_value(), self._is_unapplied.read_value()
        return Pass(self, self.is_last_pass(grads), uses, set(self._ever_unused)), is_unapplied

    def note_applied(self, counted: Pass) -> Pass:
        with after([counted.is_last]):
            write = self._is_unapplied.assign(False)
        with after([write]):
            return counted._replace(is_last=tf.identity(counted.is_last))

    def _meanwhile(self, grad: Any, source: Any) -> Any:
        """Zeros, which are the same on all ranks, as reduced gradients are."""
        part = parts.of(source)
        if part:
            return gradients.zero(part)
        if isinstance(grad, tf.IndexedSlices):
            return sums.no_rows(source, grad)
        return tf.zeros_like(grad)

    def _zeros(self, name: str, shape: Any, dtype: Any) -> Any:
        return self._keras.zeros(f"accumulated_{name}", shape, dtype)


def _has_fixed_shape(variable: Any) -> bool:
    return tf.TensorShape(variable.shape).is_fully_defined()
