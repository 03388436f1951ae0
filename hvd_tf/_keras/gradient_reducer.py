"""Reduces each gradient of a Keras optimizer exactly once.

A gradient can reach the optimizer in three states: local, from a plain tape; reduced, by a
distributed tape or the script's own allreduce; or reduced and accumulated, by this optimizer's
``compute_gradients``. `reduced_gradients` finds out which.
"""

import contextlib
import functools
import warnings
from typing import Any, Dict, FrozenSet, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from hvd_tf._core import job, reductions
from hvd_tf._core.process_sets import id_of
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import fingerprints
from hvd_tf._keras.accumulation import KerasAccumulator, Pass, id_of_variable
from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.reduced_gradients import Origin, Reduction, values_of
from hvd_tf._tensorflow.training import variable_names
from hvd_tf._tensorflow.training.accumulation import after
from hvd_tf._tensorflow.training.exchange import GradientExchange, Split, densified
from hvd_tf._tensorflow.training.sharding import Sharding, replaced

_SUM_IN_DOUBT = (
    "These gradients were changed after they were computed, so the optimizer cannot see whether "
    "they have been reduced. It sums those that differ between the ranks, and applies those that "
    "are the same on all ranks as they are. With op=Sum, that is wrong for a gradient that is the "
    "same by chance. Use a DistributedGradientTape with a plain optimizer, or a plain tape with a "
    "DistributedOptimizer."
)
_PARTLY_ACCUMULATED = (
    "With backward_passes_per_step, either all gradients that are applied together must come from "
    "this optimizer's compute_gradients, or none."
)


class _Reduced(NamedTuple):
    """A gradient that has been reduced already, or may have been."""

    reduction: Reduction
    is_same: Any = None  # while in doubt, a tensor: whether the gradient is the same on all ranks
    counted_as: Optional[Pass] = None


class GradientReducer:
    """Kept apart from the optimizer, which would put the accumulators into checkpoints."""

    def __init__(self, options: ReductionOptions, name: Optional[str]) -> None:
        self.options, self.name = options, name
        self.exchange = GradientExchange(options, name)
        self.sharding = Sharding(self.exchange)
        self.defers_reducing = False  # true while a sharded optimizer takes a whole step
        self.is_applying = False  # true while a loss scaler calls the optimizer inside it
        self._accumulators: Dict[FrozenSet[int], KerasAccumulator] = {}
        self._has_warned = False

    def __deepcopy__(self, memo: Any) -> "GradientReducer":
        return GradientReducer(self.options, self.name)

    def may_communicate(self) -> bool:
        return not job.is_initialized() or self.exchange.has_peers()

    def after_computing(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
        """Takes the result of ``compute_gradients``, whose tape may have been a distributed one."""
        if self.defers_reducing:
            return list(grads)
        marks = {i: reduced_gradients.mark_of(grad) for i, grad in enumerate(grads)}
        known = {i: _Reduced(mark) for i, mark in marks.items() if mark}
        for each in known.values():
            each.reduction.note_applied()
        results, passes = self._reduce_or_accumulate(grads, sources, known, _names(sources))
        for i, (grad, source) in enumerate(zip(results, sources)):
            if grad is not None:
                is_shared = self._is_shared(known.get(i), source)
                set_id = id_of(self.options.process_set) if is_shared else None
                reduced_gradients.mark(grad, source, set_id, *passes)
        return results

    @contextlib.contextmanager
    def applying(
        self, optimizer: Any, grads: Sequence[Any], sources: Sequence[Any]
    ) -> Iterator[Tuple[List[Any], List[Pass]]]:
        """Gives the gradients, and the passes as which they count. Without accumulation, none."""
        known = self._find_reduced(grads, sources)
        fresh = self.sharding.choose(grads, sources) - known.keys()
        names = _names(sources) if self.options.sharded else None
        split = Split()
        if fresh and optimizers.is_content_with_shares(optimizer):
            split = Split(fresh, self.sharding.is_first(sources))
        grads, passes = self._before_applying(grads, sources, known, names, split)
        planned = self.sharding.applying(grads, sources, names, fresh)
        with planned, replaced(self, {"is_applying": True}):
            yield grads, passes

    def _before_applying(
        self,
        grads: Sequence[Any],
        sources: Sequence[Any],
        known: Dict[int, _Reduced],
        names: Any,
        split: Split,
    ) -> Tuple[List[Any], List[Pass]]:
        passes = [each.counted_as for each in known.values() if each.counted_as]
        own = [each for each in passes if each.accumulator in self._accumulators.values()]
        if not own:
            return self._reduce_or_accumulate(grads, sources, known, names, split)
        if len(own) < sum(grad is not None for grad in grads):
            raise ValueError(_PARTLY_ACCUMULATED)
        doubts = [each.is_same for each in known.values() if each.is_same is not None]
        if doubts:
            with after([tf.Assert(tf.reduce_all(doubts), [_PARTLY_ACCUMULATED])]):
                own = [each._replace(is_last=tf.identity(each.is_last)) for each in own]
        return list(grads), own

    def _find_reduced(self, grads: Sequence[Any], sources: Sequence[Any]) -> Dict[int, _Reduced]:
        """By index. Only in a graph can an entry still be in doubt."""
        origins = {
            i: reduced_gradients.origin_of(grad, source)
            for i, (grad, source) in enumerate(zip(grads, sources))
            if grad is not None
        }
        origins = {i: origin for i, origin in origins.items() if origin.candidates}
        is_blank = functools.lru_cache()(lambda: _are_all_zero([grads[i] for i in origins]))
        known = {i: _likeliest(origin, grads[i], is_blank) for i, origin in origins.items()}
        doubtful = [i for i, origin in origins.items() if not origin.is_certain]
        for i, is_same in self._compare(doubtful, grads, sources, known).items():
            if not tf.executing_eagerly():
                known[i] = known[i]._replace(is_same=is_same)
            elif not is_same:
                del known[i]
        for i, each in known.items():
            # A function that only computes gradients may run again, so its reduction stays noted.
            runs_again = each.reduction.is_traced or not tf.executing_eagerly()
            if origins[i].is_certain or origins[i].is_in_same_graph or not runs_again:
                each.reduction.note_applied()
        return known

    def _compare(
        self,
        doubtful: List[int],
        grads: Sequence[Any],
        sources: Sequence[Any],
        known: Dict[int, _Reduced],
    ) -> Dict[int, Any]:
        """Whether each gradient in doubt looks reduced. Local ones go with the others."""
        shared = [i for i in doubtful if self._is_shared(known[i], sources[i])]
        if not (shared and self.exchange.has_peers()):
            return {}
        base = f"{self.name or 'optimizer'}/fingerprints of {len(shared)} gradients"
        same = fingerprints.are_same_on_all_ranks(
            [grads[i] for i in shared], base, id_of(self.options.process_set)
        )
        may_skip = not tf.executing_eagerly() or tf.reduce_any(same)
        if self.options.op == reductions.Sum and not self._has_warned and may_skip:
            self._has_warned = True
            warnings.warn(_SUM_IN_DOUBT, stacklevel=2)
        verdicts = dict.fromkeys(doubtful, tf.reduce_all(same))
        return {**verdicts, **dict(zip(shared, tf.unstack(same, len(shared))))}

    def _is_shared(self, reduced: Optional[_Reduced], source: Any) -> bool:
        """Whether the reduced gradient is the same on all of this optimizer's ranks."""
        if self.exchange.is_local(source):
            return False
        if reduced is None or reduced.reduction.unapplied is None:  # by us, or by the script
            return True
        return reduced.reduction.set_id == id_of(self.options.process_set)

    def _reduce_or_accumulate(
        self,
        grads: Sequence[Any],
        sources: Sequence[Any],
        known: Dict[int, _Reduced],
        names: Any,
        split: Optional[Split] = None,
    ) -> Tuple[List[Any], List[Pass]]:
        """Accumulated gradients are never split: the last pass looks at the whole of each."""

        def reduce_except(
            skipped: Any, grads: Sequence[Any], sources: Sequence[Any], split: Any = None
        ) -> List[Any]:
            rest = [None if i in skipped else grad for i, grad in enumerate(grads)]
            reduced = self.exchange.reduce(rest, sources, names, split)
            return [grads[i] if i in skipped else grad for i, grad in enumerate(reduced)]

        def shares(indices: Any) -> List[Any]:
            return [self._share(g, known[i]) if i in indices else g for i, g in enumerate(grads)]

        shared = {i for i, each in known.items() if self._is_shared(each, sources[i])}
        with tf.name_scope("reduce_gradients"):
            if self.options.passes > 1:
                # One sum may take both local and reduced gradients, so all of it is reduced.
                reduce = functools.partial(reduce_except, known.keys() - shared)
                results, counted = self._accumulator(sources).add_pass(
                    shares(shared), sources, reduce
                )
                return results, [counted]
            results = reduce_except(known, grads, sources, split)
            doubtful = [i for i, each in known.items() if each.is_same is not None]
            if not doubtful:
                return results, []

            def reduce_doubtful() -> List[Any]:
                others = set(range(len(grads))).difference(doubtful)
                reduced = reduce_except(others, shares(shared.intersection(doubtful)), sources)
                return [reduced[i] for i in doubtful]

            settled = compat.cond(
                tf.reduce_all([known[i].is_same for i in doubtful]),
                lambda: [densified(grads[i], self.options) for i in doubtful],
                reduce_doubtful,
            )
            by_index = dict(zip(doubtful, settled))
            return [by_index.get(i, grad) for i, grad in enumerate(results)], []

    def _share(self, grad: Any, reduced: _Reduced) -> Any:
        """What each rank must contribute for a further reduction to leave the gradient as it is."""
        if self.options.op != reductions.Sum or not self.exchange.has_peers():
            return grad
        if isinstance(grad, tf.IndexedSlices):
            values = self._share(grad.values, reduced)
            return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
        size = raw.query("size", id_of(self.options.process_set))
        divisor = size if reduced.is_same is None else v1.where_v2(reduced.is_same, size, 1)
        return grad / tf.cast(divisor, grad.dtype)

    def _accumulator(self, sources: Sequence[Any]) -> KerasAccumulator:
        """Each list of variables counts its own passes, as when one optimizer serves two models."""
        key = frozenset(map(id_of_variable, sources))
        if key not in self._accumulators:
            self._accumulators[key] = KerasAccumulator(self.options, sources)
        return self._accumulators[key]


def _names(sources: Sequence[Any]) -> Optional[List[keys.VariableKey]]:
    return None if keys.v1_graph() is None else variable_names.keys_without_numbers(sources)


def _likeliest(origin: Origin, grad: Any, is_blank: Any) -> _Reduced:
    """The newest candidate. Among eager passes, zeros come from one that was not the last."""
    reduction = origin.candidates[-1]
    counted_as = reduction.counted_as
    if counted_as is None or origin.is_certain or origin.is_in_same_graph:
        return _Reduced(reduction, counted_as=counted_as)
    if reduction.is_traced or not tf.executing_eagerly():  # its tensors cannot be used here
        is_last = counted_as.accumulator.is_last_pass([values_of(grad)])
        return _Reduced(reduction, counted_as=counted_as._replace(is_last=is_last))
    eager = [each for each in origin.candidates if each.counted_as and not each.is_traced]
    if len(eager) > 1:
        reduction = [reduction, *(x for x in eager if bool(x.counted_as.is_last) != is_blank())][-1]
    return _Reduced(reduction, counted_as=reduction.counted_as)


def _are_all_zero(grads: Sequence[Any]) -> bool:
    return not any(tf.math.count_nonzero(values_of(grad)) for grad in grads)
