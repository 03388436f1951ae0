"""Reduces a model's gradients. The optimizers and tapes share it."""

import contextlib
import copy
import functools
from typing import Any, Callable, Collection, Dict, Iterator, List, NamedTuple, Optional, Sequence

from hvd_tf._core import reductions
from hvd_tf._core.compression import NoneCompressor
from hvd_tf._core.process_sets import ProcessSet, has_peers, id_of
from hvd_tf._core.training import combinations, grouping
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys, raw, shares, xla_library
from hvd_tf._tensorflow.ops.reducer import Reducer
from hvd_tf._tensorflow.tables import gradients, parts
from hvd_tf._tensorflow.training import overflows, repeated_rows, variables
from hvd_tf._tensorflow.training.accumulation import densified
from hvd_tf._tensorflow.training.low_rank import ErrorFeedback

_LARGE_GROUP = 32


class Split(NamedTuple):
    """The gradients of which each rank needs only its own share."""

    indices: Collection[int] = ()
    whole: Any = 0  # an int32 that asks for whole gradients after all, as a demand may
    demand: Optional[shares.Demand] = None


class GradientExchange:
    """``name``, if the user gave one, keeps these gradients apart from other models'."""

    def __init__(self, options: ReductionOptions, name: Optional[str] = None) -> None:
        if not isinstance(name, (str, type(None))):
            raise TypeError(f"name must be a string, not {name!r}.")
        self.options = options
        self._name = name
        self.reducer = Reducer(
            options.op,
            options.prescale,
            options.postscale,
            NoneCompressor if options.low_rank else options.compression,
            options.device_dense,
            options.device_sparse,
        )
        self._groups = options.groups
        if isinstance(self._groups, (list, tuple)):
            self._groups = [variables.flatten(listed) for listed in self._groups]
        self.has_reduced = False
        self._is_active = True
        self._merges_rows = self._is_whole_step = False
        self._loss_scale: Callable[[], Any] = lambda: None
        self._feedback: Optional[ErrorFeedback] = None  # of an eager program
        self._local: Dict[int, Any] = {}

    def inactive(self) -> "GradientExchange":
        """A copy that leaves gradients as they are."""
        result = copy.copy(self)
        result._is_active = False
        return result

    def has_peers(self) -> bool:
        return self._is_active and has_peers(self.options.process_set)

    def reduces_gradients(self) -> bool:
        return self.has_peers() and self.options.sync_every == 1

    def keep_local(self, variable: Any) -> None:
        """A sharded table's rows still go to their owners."""
        found = map(compat.backing, variables.flatten([variable]))
        self._local.update((id(each), each) for each in found if not parts.of(each))

    def is_local(self, source: Any) -> bool:
        return id(compat.backing(source)) in self._local

    def adopt_local(self, source: Any, origin: reduced_gradients.Origin) -> None:
        """A variable that was registered as local with the tape of its gradient is so here too."""
        if any(each.process_set is None for each in origin.reductions if each.is_of(source)):
            self.keep_local(source)

    def set_of(self, source: Any) -> Optional[ProcessSet]:
        """The ranks that share this variable, or None for a local one."""
        return None if self.is_local(source) else self.options.process_set

    @contextlib.contextmanager
    def in_whole_step(self, merges_rows: bool) -> Iterator[None]:
        """For a step whose gradients only the rule sees. ``repeated_rows`` says when to merge."""
        before = self._merges_rows, self._is_whole_step
        self._merges_rows, self._is_whole_step = merges_rows, True
        try:
            yield
        finally:
            self._merges_rows, self._is_whole_step = before

    @contextlib.contextmanager
    def scaled_by(self, loss_scale: Callable[[], Any]) -> Iterator[None]:
        """For gradients that a loss scaler has yet to divide. The function may give None."""
        before, self._loss_scale = self._loss_scale, loss_scale
        try:
            yield
        finally:
            self._loss_scale = before

    def prefix(self) -> str:
        return keys.name_model(self._name, id_of(self.options.process_set))

    def reduce(
        self,
        grads: Sequence[Any],
        sources: Sequence[Any],
        names: Optional[Sequence[keys.VariableKey]] = None,
        split: Optional[Split] = None,
    ) -> List[Any]:
        """``names`` replaces the keys that the variables' own names would give."""
        found = enumerate(zip(grads, map(parts.of, sources)))
        tables = {i: part for i, (grad, part) in found if part and grad is not None}
        for part in tables.values():
            gradients.check_options(self.options, part)
        if not self.has_peers():
            return list(grads)
        self.has_reduced = True
        grads = [densified(grad, source, self.options) for grad, source in zip(grads, sources)]
        names = names or keys.of_variables(sources)
        present = [i for i, grad in enumerate(grads) if grad is not None]
        shared = [i for i in present if not self.is_local(sources[i])]
        local = [i for i in present if self.is_local(sources[i])]
        for i in [i for i in shared if i not in tables]:
            _refuse_dynamic_table(sources[i], grads[i])
            if isinstance(grads[i], tf.IndexedSlices):
                details = dict(error=NotImplementedError, variable=names[i].path)
                self.options.check(combinations.TENSORFLOW, combinations.SPARSE, **details)
        if shared and self.reduces_gradients():
            for i in shared if xla_library.is_compiling() else []:
                grads[i].set_shape(sources[i].shape)  # which a tape may not know
            if local:
                # A shared gradient carries the news, since some ranks may have no local variables.
                # The first in the list is usually the last to be computed, so no other has to wait.
                carrier = min(shared, key=lambda i: isinstance(grads[i], tf.IndexedSlices))
                has_overflowed = overflows.in_any([grads[i] for i in local])
                grads[carrier] = overflows.planted(grads[carrier], has_overflowed)
            if tables:
                is_mean = self.options.op == reductions.Average
                given = [grads[i] for i in tables], list(tables.values())
                sent = gradients.sent(*given, self.prefix(), is_mean, self._merges_rows)
                for i, grad in zip(tables, sent):
                    grads[i] = grad
            self._reduce_shared(shared, tables, grads, sources, names, split or Split())
            for i in shared:
                reduced_gradients.mark(grads[i], self.options.process_set, sources[i])
        for i in local if self.options.scale_local_gradients else []:
            grads[i] = divided(grads[i], raw.query("size", id_of(self.options.process_set)))
        return grads

    def _reduce_shared(
        self,
        shared: List[int],
        tables: Collection[int],
        grads: List[Any],
        sources: Sequence[Any],
        names: Sequence[keys.VariableKey],
        split: Split,
    ) -> None:
        """Replaces those gradients, except the tables', which have been sent."""
        set_id, prefix = id_of(self.options.process_set), self.prefix()
        dense = [i for i in shared if not isinstance(grads[i], tf.IndexedSlices)]
        dense.sort(key=names.__getitem__)
        factorized = set(dense if self.options.low_rank else ())
        exact = [i for i in shared if i not in factorized and i not in tables]
        groups = self._groups_for([] if factorized else [sources[i] for i in dense])
        reduce_shares: Any = None if factorized else self._share_reducer(split, grads, names)
        for group in _parted(grouping.cut(exact, sources, groups), split.indices):
            group.sort(key=names.__getitem__)
            reduced = (reduce_shares if group[0] in split.indices else self.reducer.reduce)(
                [repeated_rows.merged(grads[i]) if self._merges_rows else grads[i] for i in group],
                f"{prefix}gradient of {names[group[0]].base}",
                set_id,
                [names[i].path for i in group],
            )
            if len(group) >= _LARGE_GROUP and not tf.executing_eagerly():
                reduced = _through_one_op(reduced)
            for i, grad in zip(group, reduced):
                grads[i] = grad
        if not factorized:
            return

        def allreduce(tensors: List[Any], what: str) -> List[Any]:
            base = f"{prefix}gradient of {names[dense[0]].base} and the rest: {what}"
            labels = [str(self.options.low_rank), *(names[i].path for i in dense)]
            return self.reducer.reduce(tensors, base, set_id, labels)

        reduced = self._error_feedback().reduce(
            [grads[i] for i in dense],
            [sources[i] for i in dense],
            allreduce,
            self._loss_scale(),
            [grads[i] for i in [*exact, *tables]],
        )
        for i, grad in zip(dense, reduced):
            grads[i] = grad

    def _groups_for(self, dense: List[Any]) -> Any:
        """As a rule, each gradient has its own op, and so leaves as soon as it is computed."""
        if self._groups is not None:
            return self._groups
        if compat.collectives_run_in_turn():
            return 1
        # A v1 script may run some of its gradients without the inputs that the others need.
        if not self._is_whole_step and keys.v1_graph() is not None:
            return None
        sizes = [tf.TensorShape(source.shape).num_elements() for source in dense]
        limit = grouping.SMALL_ELEMENTS
        return grouping.of_small([x for x, n in zip(dense, sizes) if n is not None and n <= limit])

    def _error_feedback(self) -> ErrorFeedback:
        """In a v1 graph each call has its own, since several may be part of one run."""
        if keys.v1_graph() is not None:
            return ErrorFeedback(self.options.compression)
        self._feedback = self._feedback or ErrorFeedback(self.options.compression)
        return self._feedback

    def _share_reducer(self, split: Split, grads: List[Any], names: Sequence[Any]) -> Any:
        whole = split.whole
        if split.demand:
            # After a gradient, or a run that fails at the end of the data might still take part.
            last = max(split.indices, key=names.__getitem__)
            base = f"{self.prefix()}use of the gradient of {names[last].base}"
            with tf.control_dependencies([grads[last]]):
                whole = split.demand.on_any_rank(base, id_of(self.options.process_set))
        return functools.partial(shares.reduce, self.reducer, whole=whole)


def _refuse_dynamic_table(source: Any, grad: Any) -> None:
    """A variable of tensorflow-recommenders-addons holds the rows that a step has looked up."""
    is_sparse = isinstance(grad, tf.IndexedSlices)
    has_no_rows = is_sparse and tf.TensorShape(source.shape).num_elements() == 0
    if has_no_rows or type(source).__module__.startswith("tensorflow_recommenders_addons."):
        raise ValueError(
            f"{compat.variable_path(source)!r} has no fixed rows, as a dynamic embedding, so a row "
            "of its gradient may belong to another id on each rank. Give it to register_local_var."
        )


def _through_one_op(grads: List[Any]) -> List[Any]:
    """TensorFlow gives each consumer of an asynchronous op a task in its thread pool.

    Those of an ordinary op run in line, which is far cheaper for small updates.
    """
    dense = [grad for grad in grads if not isinstance(grad, tf.IndexedSlices)]
    passed = iter(dense and tf.identity_n(dense))
    return [grad if isinstance(grad, tf.IndexedSlices) else next(passed) for grad in grads]


def _parted(groups: List[List[int]], chosen: Collection[int]) -> List[List[int]]:
    """Parts the chosen indices of each group from the others."""
    halves = [[i for i in group if (i in chosen) == x] for group in groups for x in (True, False)]
    return [half for half in halves if half]


def divided(grad: Any, size: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(divided(grad.values, size), grad.indices, grad.dense_shape)
    return grad / tf.cast(size, grad.dtype)
