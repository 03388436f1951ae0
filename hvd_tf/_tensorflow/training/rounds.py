"""``sync_every`` in TensorFlow's ops. ``_core/training/local_steps.py`` has the terms.

The graph itself counts the updates and combines, so loops, XLA and imported graphs do so too.
"""

import collections
import ctypes
import weakref
from typing import Any, Callable, List, NamedTuple, Sequence, Tuple

import numpy as np

from hvd_tf._core import reductions
from hvd_tf._core.compression import NoneCompressor
from hvd_tf._core.process_sets import id_of
from hvd_tf._core.training import local_steps
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys, raw
from hvd_tf._tensorflow.ops.countdown import NEVER, Countdown
from hvd_tf._tensorflow.ops.reducer import Reducer
from hvd_tf._tensorflow.training.accumulation import after
from hvd_tf._tensorflow.training.low_rank import ErrorFeedback
from hvd_tf._tensorflow.training.scratch import Scratch, done, write

_SAMPLES = 16  # of each weight, to show that something else has written to it
_namesakes: "collections.Counter[Any]" = collections.Counter()


class Progress(NamedTuple):
    rounds: int  # since the last join
    updates: int  # in the unfinished round


class Rounds:
    """Those of one list of weights. The ``sampled`` ones are cheap to read in each step."""

    def __init__(
        self,
        options: ReductionOptions,
        reducer: Reducer,
        prefix: str,
        weights: Sequence[Any],
        names: Sequence[keys.VariableKey],
        sampled: Sequence[Any],
    ) -> None:
        self._options, self._reducer = options, reducer
        self._set_id = id_of(self._options.process_set)
        order = sorted(range(len(weights)), key=names.__getitem__)
        self._weights = [compat.backing(weights[i]) for i in order]
        self._labels = [f"sync_every={self._options.sync_every}", *(names[i].path for i in order)]
        # Two models may have the same names, and their rounds may end in the same step.
        name = f"{prefix}{len(order)} weights from {names[order[0]].base}"
        _namesakes[name, tuple(options.process_set.ranks)] += 1
        self.name = f"{name}, number {_namesakes[name, tuple(options.process_set.ranks)]}"
        self._constraints = [_constraint_of(weights[i]) for i in order]

        self._scratch = scratch = Scratch()
        self._rounds, self._updates = (scratch.zeros(x, [], tf.int64) for x in Progress._fields)
        anchored = [] if options.compression is NoneCompressor else self._weights
        self._anchors = [scratch.zeros("anchor", x.shape, _dtype(x), x.device) for x in anchored]
        self._is_anchored = scratch.zeros("is_anchored", [], tf.bool)
        self._sampled = [compat.backing(x) for x in sampled if anchored and _size(x)]
        self._samples = scratch.zeros("samples", [len(self._sampled), _SAMPLES], tf.float32)
        self._feedback = options.low_rank and ErrorFeedback(options.low_rank)
        if self._feedback:
            self._feedback.prepare(self._weights)

        # Python counts too, since no variable can be read once the session is closed.
        self._passes = Countdown(lambda _: None, tuple)
        self._passes.remaining.value = NEVER
        weakref.finalize(self, _warn, self._passes.remaining, options.passes, options.sync_every)
        if keys.v1_graph() is not None:  # which may be finalized by the time that they are needed
            with tf.init_scope():
                self._ops = {x.__name__: x() for x in (self._read, self._finish, self._restart)}

    def around(self, update: Callable[[], Any], grads: Sequence[Any]) -> Tuple[Any, Any]:
        """Counts the update, and combines after the last of a round.

        Returns the update's result, and in a graph an op that does all of that.
        """
        with after(list(grads)), self._scratch.ready():
            is_anchored = self._check_anchors()
            with after([is_anchored]):
                updates = self._updates.read_value() + 1
        with after([updates]):
            result = update()

        def go_on() -> Any:
            writes = [write(self._updates, updates)]
            return done(writes + self._note(is_anchored) if self._anchors else writes)

        with after([each for each in tf.nest.flatten(result) if _is_in_graph(each)]):
            is_due = updates >= self._options.sync_every
            ended = compat.cond(is_due, lambda: self._combine(is_anchored), go_on)
        with after([ended]):
            return result, self._passes.tick(self._options.passes)

    def progress(self, session: Any) -> Progress:
        return Progress._make(map(int, self._run(self._read, session)))

    def finish(self, session: Any) -> None:
        """Ends the round early. It pairs with the end of any round on the other ranks."""
        self._run(self._finish, session)
        self._passes.remaining.value = NEVER

    def restart(self, session: Any) -> None:
        self._run(self._restart, session)
        self._passes.remaining.value = NEVER

    def is_finished_by(self, fetches: Sequence[Any]) -> bool:
        """Whether these are the fetches of ``finish``, in a v1 graph."""
        return any(each is self._ops["_finish"] for each in fetches)

    def _run(self, method: Callable[[], Any], session: Any) -> Any:
        return method() if session is None else session.run(self._ops[method.__name__])

    def _read(self) -> List[Any]:
        with self._scratch.ready():
            return [self._rounds.read_value(), self._updates.read_value()]

    def _finish(self) -> Any:
        with self._scratch.ready():
            return self._combine(self._check_anchors())

    def _restart(self) -> Any:
        with self._scratch.ready():
            return done([write(each, np.int64(0)) for each in (self._rounds, self._updates)])

    def _check_anchors(self) -> Any:
        if not self._anchors:
            return tf.constant(False)
        is_untouched = tf.reduce_all(tf.equal(self._sample(), self._samples.read_value()))
        return self._is_anchored.read_value() & is_untouched

    def _sample(self) -> Any:
        rows = []
        for weight in self._sampled:
            places = np.linspace(0, _size(weight) - 1, _SAMPLES, dtype=np.int64)
            elements = tf.gather(tf.reshape(weight.read_value(), [-1]), places)
            rows.append(tf.cast(elements, tf.float32))
        return tf.stack(rows) if rows else tf.zeros(self._samples.shape)

    def _note(self, is_anchored: Any) -> List[Any]:
        return [write(self._is_anchored, is_anchored), write(self._samples, self._sample())]

    def _combine(self, is_anchored: Any) -> Any:
        """An average divides by all ranks, so that of 1 gives the share that has not joined."""
        if self._anchors:
            mine = tf.stack([1.0, 1 - tf.cast(is_anchored, tf.float32)])
            present, unanchored = tf.unstack(self._average([mine], "vote")[0], 2)
            values = compat.cond(
                unanchored > 0, lambda: self._means(present), lambda: self._moved_anchors(present)
            )
        else:
            present, *means = self._average([tf.constant(1.0), *self._values()], "mean")
            values = [_over(mean, present) for mean in means]
        values = [constrain(value) for constrain, value in zip(self._constraints, values)]
        writes = [write(x, value) for x, value in zip(self._anchors, values)]
        writes += [write(x, value) for x, value in zip(self._weights, values)]
        with after(writes):
            writes = [write(self._updates, np.int64(0)), write(self._rounds, self._rounds + 1)]
            return done(writes + self._note(present > 1 - 1e-6) if self._anchors else writes)

    def _values(self) -> List[Any]:
        return [weight.read_value() for weight in self._weights]

    def _means(self, present: Any) -> List[Any]:
        with after([self._feedback.scratch.cleared()] if self._feedback else []):
            return [_over(mean, present) for mean in self._average(self._values(), "mean")]

    def _moved_anchors(self, present: Any) -> List[Any]:
        def average(tensors: List[Any], what: str) -> List[Any]:
            return self._reducer.reduce(tensors, self._key(what), self._set_id, self._labels)

        anchors = [anchor.read_value() for anchor in self._anchors]
        changes = [value - anchor for value, anchor in zip(self._values(), anchors)]
        if self._feedback:
            changes = self._feedback.reduce(changes, self._weights, average)
        else:
            changes = average(changes, "changes")
        return [anchor + _over(change, present) for anchor, change in zip(anchors, changes)]

    def _average(self, tensors: List[Any], what: str) -> List[Any]:
        options = dict(tensors=tensors, reduction=reductions.Average)
        return list(raw.run("allreduce", self._key(what), self._set_id, self._labels, **options))

    def _key(self, what: str) -> str:
        return keys.Exact(f"{what} of {self.name}")


def _constraint_of(weight: Any) -> Callable[[Any], Any]:
    """Optimizers apply it after each update. Neither a mean nor its approximation need keep it."""
    return weight.constraint or (lambda value: value)


def _size(weight: Any) -> int:
    return tf.TensorShape(weight.shape).num_elements()


def _dtype(weight: Any) -> Any:
    return weight.dtype.base_dtype


def _over(tensor: Any, share: Any) -> Any:
    return tensor / tf.cast(share, tensor.dtype)


def _is_in_graph(result: Any) -> bool:
    """An optimizer returns an op, a tensor, a variable that stands for its last write, or None."""
    if isinstance(result, tf.Variable):
        return keys.v1_graph() is not None
    return isinstance(result, tf.Operation) or compat.is_symbolic(result)


def _warn(remaining: ctypes.c_int64, passes: int, sync_every: int) -> None:
    local_steps.warn_if_unfinished((NEVER - remaining.value) // passes % sync_every, sync_every)
