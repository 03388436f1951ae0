"""Reduces each gradient of a Keras optimizer exactly once.

A gradient can reach the optimizer in three states: local, from a plain tape; reduced, by a
distributed tape or the script's own allreduce; or reduced and accumulated, by this optimizer's
``compute_gradients``. `reduced_gradients` says which. Where it is not certain, the ranks compare
the gradient: one that differs between them has not been reduced.
"""

import contextlib
import functools
from typing import Any, Dict, FrozenSet, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from hvd_tf._core import job, reductions
from hvd_tf._core.process_sets import id_of
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import threads
from hvd_tf._keras.accumulation import KerasAccumulator, Pass, id_of_variable
from hvd_tf._keras.compat import Keras, is_building_its_graph, optimizers
from hvd_tf._keras.updates import UpdateCounter
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.reduced_gradients import Origin, Reduction, values_of
from hvd_tf._tensorflow.tables import gradients, parts
from hvd_tf._tensorflow.training import assertions, fingerprints, variable_names
from hvd_tf._tensorflow.training.accumulation import densified
from hvd_tf._tensorflow.training.exchange import GradientExchange, Split, divided
from hvd_tf._tensorflow.training.sharding import Sharding, replaced

_REMEDY = (
    "Apply reduced gradients with a plain optimizer, or let this DistributedOptimizer do all the "
    "reducing. Its clipnorm, global_clipnorm and clipvalue act on the reduced gradients."
)
_MAY_BE_SUMMED = (
    "With op=Sum, the optimizer cannot know whether these gradients have been summed already: some "
    f"are the same on all ranks, but were changed or passed on since any reduction. {_REMEDY}"
)
_PARTLY_SUMMED = "With op=Sum, the gradient of {!r} would be counted twice in part: {}. " + _REMEDY
_MIXED = f"With op=Sum, a gradient that mixes reduced and local ones would count twice. {_REMEDY}"
_PARTLY_ACCUMULATED = (
    "With backward_passes_per_step, either all gradients that are applied together must come from "
    "this optimizer's compute_gradients, or none."
)
_UNKNOWN_PASS = (
    "With backward_passes_per_step, the optimizer cannot know which pass these gradients belong "
    "to: they were changed or passed on, and those of the latest compute_gradients have been "
    "applied. Apply each call's gradients before the next call, or do all in one tf.function."
)


class _Findings(NamedTuple):
    """What is known of one call's gradients, by their indices. The others are local."""

    reduced: Dict[int, Origin]
    doubtful: Dict[int, Origin]  # reduced, if all of them are the same on all ranks
    untraceable: List[int]  # the script may have summed them, but nothing shows that it has


class GradientReducer:
    """Kept apart from the optimizer, which would put the accumulators into checkpoints."""

    def __init__(self, keras: Keras, options: ReductionOptions, name: Optional[str]) -> None:
        self._keras, self.options, self.name = keras, options, name
        self.exchange = GradientExchange(options, name)
        self.sharding = Sharding(self.exchange)
        self.defers_reducing = False  # true while a sharded optimizer takes a whole step
        self.is_applying = False  # true while a loss scaler calls the optimizer inside it
        self._accumulators: Dict[FrozenSet[int], KerasAccumulator] = {}
        self._update_counter: Optional[UpdateCounter] = None
        self._made_at = reduced_gradients.next_event()
        self._applied_at: Dict[int, int] = {}  # the last eager step, by the id of a variable

    def __deepcopy__(self, memo: Any) -> "GradientReducer":
        return GradientReducer(self._keras, self.options, self.name)

    def may_communicate(self) -> bool:
        return not job.is_initialized() or self.exchange.has_peers()

    def update_counter(self, optimizer: Any) -> UpdateCounter:
        if self._update_counter is None:
            self._update_counter = UpdateCounter(optimizer, self.options.passes)
        return self._update_counter

    def after_computing(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
        """Takes the result of ``compute_gradients``, whose tape may have been a distributed one."""
        if self.defers_reducing:
            return list(grads)
        marked = [grad if reduced_gradients.mark_of(grad) else None for grad in grads]
        found = self._find_reduced(marked, sources)
        for origin in found.reduced.values():
            _note_applied(origin)
        results, passes = self._reduce_or_accumulate(grads, sources, found, None, _names(sources))
        for each in passes:
            results = each.accumulator.hand_out(each, results)
        for grad, source in zip(results, sources):
            if grad is not None:
                reduced_gradients.hand_out(grad, self.exchange.set_of(source), source, *passes)
        return results

    @contextlib.contextmanager
    def applying(
        self, optimizer: Any, grads: Sequence[Any], sources: Sequence[Any]
    ) -> Iterator[Tuple[List[Any], List[Pass]]]:
        """Gives the gradients, and the passes as which they count. Without accumulation, none."""
        grads, found, is_same = self._compare(grads, sources, self._find_reduced(grads, sources))
        if tf.executing_eagerly():
            now = reduced_gradients.next_event()
            self._applied_at.update(dict.fromkeys(map(id_of_variable, sources), now))
        known = {**found.reduced, **found.doubtful}
        fresh = self.sharding.choose(grads, sources) - known.keys()
        names = _names(sources) if self.options.sharded else None
        split = Split()
        if fresh and optimizers.is_content_with_shares(optimizer):
            split = Split(fresh)
        passes = self._own_passes(grads, known, is_same)
        if not passes:
            with self.exchange.in_whole_step(optimizers.sums_repeated_rows(optimizer)):
                grads, passes = self._reduce_or_accumulate(
                    grads, sources, found, is_same, names, split
                )
        planned = self.sharding.applying(grads, sources, names, fresh)
        with planned, replaced(self, {"is_applying": True}):
            yield grads, passes

    def _find_reduced(self, grads: Sequence[Any], sources: Sequence[Any]) -> _Findings:
        found = _Findings({}, {}, [])
        for i, (grad, source) in enumerate(zip(grads, sources)):
            if grad is None:
                continue
            origin = reduced_gradients.origin_of(grad, source)
            self.exchange.adopt_local(source, origin)
            usable = self._usable(origin, source)
            if usable.reductions:
                (found.reduced if usable.is_certain else found.doubtful)[i] = usable
            elif not origin.is_certain and self._may_be_from_script(grad, source):
                if self.options.op == reductions.Sum:
                    found.untraceable.append(i)
                elif isinstance(grad, tf.IndexedSlices):  # a second mean would repeat its rows
                    found.doubtful[i] = usable
        return found

    def _usable(self, origin: Origin, source: Any) -> Origin:
        """The origin with only the reductions that make ours needless."""
        if not origin.reductions or self.exchange.is_local(source):
            return origin
        ours = self.options.process_set
        marks = origin.reductions if origin.is_in_graph else self._latest(origin.reductions)
        covering = [each for each in marks if each.covers(ours)]
        if origin.has_backward_pass:  # then the script's own allreduce gave only a factor
            covering = [each for each in covering if each.is_of(source)]
        if self.options.op == reductions.Sum and self.exchange.has_peers():
            name = compat.variable_path(source)
            if covering and origin.has_backward_pass:
                raise ValueError(_PARTLY_SUMMED.format(name, "it mixes reduced and local ones"))
            for other in [] if covering or origin.has_backward_pass else marks:
                if other.process_set and len(set(other.process_set.ranks) & set(ours.ranks)) > 1:
                    reason = f"it has been reduced over ranks {other.process_set.ranks}"
                    raise ValueError(_PARTLY_SUMMED.format(name, reason))
        if not (covering or origin.is_in_graph or marks[0].is_traced):
            marks[0].note_applied()
        is_certain = origin.is_certain and len(covering) == len(marks)
        return origin._replace(reductions=covering, is_certain=is_certain)

    def _latest(self, marks: List[Reduction]) -> List[Reduction]:
        """Another optimizer may have counted a pass of the same variable since this one has."""
        accumulators = list(self._accumulators.values())
        for mark in reversed(marks):
            if not isinstance(mark.counted_as, Pass):
                break
            if mark.counted_as.accumulator in accumulators:
                return [mark]
        return marks[-1:]

    def _may_be_from_script(self, grad: Any, source: Any) -> bool:
        if self.exchange.is_local(source) or not self.exchange.reduces_gradients():
            return False
        if parts.of(source):  # its rows would be refused
            return False
        since = self._applied_at.get(id_of_variable(source), self._made_at)
        return reduced_gradients.may_be_from_script(
            grad, source, self.options.process_set, since, self._made_at
        )

    def _compare(
        self, grads: Sequence[Any], sources: Sequence[Any], found: _Findings
    ) -> Tuple[List[Any], _Findings, Any]:
        """Settles eager doubts. For those of a graph, also gives a tensor that settles them."""
        grads = list(grads)
        is_same: Any = True
        shared = [i for i in found.doubtful if not self.exchange.is_local(sources[i])]
        compared = shared + found.untraceable
        tables = [(grads[i], parts.of(sources[i])) for i in shared if parts.of(sources[i])]
        if tables:
            # Its rows say it. After clipping by a norm, the other gradients may differ in one bit.
            is_same = gradients.was_sent(*tables[0])  # type: ignore[arg-type]
        elif compared and self.exchange.reduces_gradients():
            base = f"{self.name or 'optimizer'}/fingerprints of {len(compared)} gradients"
            set_id, values = id_of(self.options.process_set), [grads[i] for i in compared]
            same = fingerprints.are_same_on_all_ranks(values, base, set_id)
            is_same = tf.reduce_all(same[: len(shared)])
            if self.options.op == reductions.Sum:
                # A further sum would multiply one that is the same on all ranks, unless it is zero.
                matters = same & tf.stack([_has_nonzero(each) for each in values])
                is_unknown = ~is_same & tf.reduce_any(matters[: len(shared)])
                is_unknown |= tf.reduce_any(matters[len(shared) :])
                values = assertions.passed_on(values, is_unknown, _MAY_BE_SUMMED)
                # One that comes from a sum, and yet differs, has a part of this rank's own too.
                from_sums = [k for k, i in enumerate(shared) if found.doubtful[i].is_in_graph]
                if from_sums:
                    is_mixed = ~tf.reduce_all(tf.gather(same, from_sums))
                    values = assertions.passed_on(values, is_mixed, _MIXED)
                for i, grad in zip(compared, values):
                    grads[i] = grad
        if tf.executing_eagerly() or is_same is True:
            settled = {**found.reduced, **(found.doubtful if is_same else {})}
            found, is_same = _Findings(settled, {}, []), None
        for origin in [*found.reduced.values(), *found.doubtful.values()]:
            _note_applied(origin)
        return grads, found, is_same

    def _own_passes(self, grads: List[Any], known: Dict[int, Origin], is_same: Any) -> List[Pass]:
        """The passes as which this optimizer's ``compute_gradients`` has counted the gradients."""
        accumulators = list(self._accumulators.values())
        counted = [
            (origin.reductions[-1].counted_as, origin)
            for origin in known.values()
            if origin.reductions and isinstance(origin.reductions[-1].counted_as, Pass)
            if origin.reductions[-1].counted_as.accumulator in accumulators
        ]
        if not counted:
            return []
        present = [values_of(grad) for grad in grads if grad is not None]
        if len(counted) < len(present):
            raise ValueError(_PARTLY_ACCUMULATED)
        passes = {id(each): each for each, origin in counted if _is_traceable(origin)}
        untraced = [each.accumulator for each, origin in counted if not _is_traceable(origin)]
        for accumulator in dict.fromkeys(untraced):
            latest, is_unapplied = accumulator.latest(present)
            passes[id(accumulator)] = _checked(latest, ~is_unapplied, _UNKNOWN_PASS)
        found = list(passes.values())
        if is_same is not None:
            found = [_checked(each, ~is_same, _PARTLY_ACCUMULATED) for each in found]
        return [each.accumulator.note_applied(each) for each in found]

    def _reduce_or_accumulate(
        self,
        grads: Sequence[Any],
        sources: Sequence[Any],
        found: _Findings,
        is_same: Any,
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

        known = found.reduced.keys() | found.doubtful.keys()
        if any(grad is not None and i not in found.reduced for i, grad in enumerate(grads)):
            threads.claim(self.exchange, sources)
        with tf.name_scope("reduce_gradients"):
            if self.options.passes > 1:
                # One sum may take both local and reduced gradients, so all of it is reduced.
                local = {i for i in known if self.exchange.is_local(sources[i])}
                grads = list(grads)
                shared = sorted(known - local) if self.exchange.reduces_gradients() else []
                shared = [i for i in shared if not parts.of(sources[i])]  # whose rows stay put
                gain = self._gain(sources) if shared else None
                for i in shared:
                    is_reduced = True if i in found.reduced else is_same
                    grad = densified(grads[i], sources[i], self.options)
                    if isinstance(grad, tf.IndexedSlices):
                        grads[i] = self._own_rows(grad, is_reduced, sources, i)
                    else:
                        grads[i] = divided(grad, v1.where_v2(is_reduced, gain, 1.0))
                reduce = functools.partial(reduce_except, local)
                results, counted = self._accumulator(sources).add_pass(grads, sources, reduce)
                return results, [counted]
            results = reduce_except(known, grads, sources, split)
            if not found.doubtful:
                return results, []

            def reduce_doubtful() -> List[Any]:
                reduced = reduce_except(range(len(grads)) - found.doubtful.keys(), grads, sources)
                return [reduced[i] for i in found.doubtful]

            settled = compat.cond(
                is_same,
                lambda: [densified(grads[i], sources[i], self.options) for i in found.doubtful],
                reduce_doubtful,
            )
            by_index = dict(zip(found.doubtful, settled))
            return [by_index.get(i, grad) for i, grad in enumerate(results)], []

    def _gain(self, sources: Sequence[Any]) -> Any:
        """The factor that a further reduction puts on a reduced gradient. Joined ranks lower it."""
        set_id = id_of(self.options.process_set)
        first = min(_names(sources) or keys.of_variables(sources))
        base, one = f"{self.exchange.prefix()}ranks that reduce {first.base}", tf.constant(1.0)
        count = raw.run("allreduce", base, set_id, tensors=[one], reduction=reductions.Sum)[0]
        if self.options.op == reductions.Sum:
            return count
        return count / tf.cast(raw.query("size", set_id), count.dtype)

    def _own_rows(self, grad: Any, is_reduced: Any, sources: Sequence[Any], index: int) -> Any:
        """The share of a reduced gradient's rows from which a further reduction makes it again.

        With a share of each row's values, the rows would be repeated, which changes their norm.
        """
        set_id, rank = id_of(self.options.process_set), tf.cast(raw.query("rank"), tf.int64)
        key = (_names(sources) or keys.of_variables(sources))[index]
        base = f"{self.exchange.prefix()}ranks that reduce the rows of {key.base}"
        (ranks,) = raw.run("allgather", base, set_id, tensors=[[rank]]).outputs
        first = v1.where_v2(is_reduced, tf.reduce_sum(tf.cast(ranks < rank, tf.int32)), 0)
        chosen = tf.range(tf.size(grad.indices))[
            first :: v1.where_v2(is_reduced, tf.size(ranks), 1)
        ]
        size = 1 if self.options.op == reductions.Sum else raw.query("size", set_id)
        factor = tf.cast(v1.where_v2(is_reduced, size, 1), grad.dtype)
        values, indices = (tf.gather(each, chosen) for each in (grad.values, grad.indices))
        return tf.IndexedSlices(values * factor, indices, grad.dense_shape)

    def _accumulator(self, sources: Sequence[Any]) -> KerasAccumulator:
        """Each list of variables counts its own passes, as when one optimizer serves two models."""
        key = frozenset(map(id_of_variable, sources))
        if key not in self._accumulators:
            names = _names(sources) or keys.of_variables(sources)
            self._accumulators[key] = KerasAccumulator(self._keras, self.exchange, sources, names)
        return self._accumulators[key]


def _names(sources: Sequence[Any]) -> Optional[List[keys.VariableKey]]:
    is_before_callbacks = keys.v1_graph() is not None or is_building_its_graph()
    return variable_names.keys_without_numbers(sources) if is_before_callbacks else None


def _is_traceable(origin: Origin) -> bool:
    return origin.is_certain or origin.is_in_graph


def _note_applied(origin: Origin) -> None:
    for each in origin.reductions if _is_traceable(origin) else origin.reductions[-1:]:
        # A function that only computes gradients may run again, so its reduction stays noted.
        if _is_traceable(origin) or (tf.executing_eagerly() and not each.is_traced):
            each.note_applied()


def _checked(counted: Pass, unless: Any, message: str) -> Pass:
    return counted._replace(is_last=assertions.passed_on(counted.is_last, unless, message))


def _has_nonzero(grad: Any) -> Any:
    values = tf.convert_to_tensor(values_of(grad))
    return tf.reduce_any(tf.not_equal(values, tf.zeros([], values.dtype)))
