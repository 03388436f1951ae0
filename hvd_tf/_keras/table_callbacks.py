"""What ``fit``, ``evaluate`` and ``predict`` do for a model with sharded tables."""

import functools
from typing import Any, List, Sequence

from hvd_tf._core import objects
from hvd_tf._keras import table_files, table_updates
from hvd_tf._keras.compat import Keras, callbacks, keras_of
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.tables import parts, restoring, saving
from hvd_tf._tensorflow.training.join import wait_for_all

_NAME = "<Keras with a ShardedEmbedding>"
_EPOCH_END = "ends an epoch"


@functools.lru_cache(maxsize=None)
def enable(keras: Keras) -> None:
    table_files.enable(keras)
    table_updates.enable(keras)
    callbacks.rearrange(keras, functools.partial(_rearranged, keras))


def check_shares(model: Any, is_empty: bool) -> None:
    """For ``hvd.evaluate``, in which a rank with no examples makes no lookups."""
    for part in parts.among(model.weights)[:1] if model.built else []:
        are_empty = objects.allgather_object(is_empty, name=_NAME)
        if any(are_empty) and not all(are_empty):
            raise ValueError(
                f"Rank {are_empty.index(True)} has no examples to evaluate, but the others need "
                f"its rows of {part}. Give every rank the same number of batches."
            )


def _session(model: Any) -> Any:
    return None if tf.executing_eagerly() else keras_of(model).session()


def _rearranged(keras: Keras, given: List[Any]) -> List[Any]:
    """The savers go last, since a rank in another callback's collective sends no rows."""
    savers = [each for each in given if callbacks.saves(keras, each)]
    first = _InStep(savers)
    others = [each for each in given if each not in savers]
    return [first, *others, _Bracket(first, is_end=False), *savers, _Bracket(first, is_end=True)]


class _InStep(callbacks.Callback):
    """Turns the stall of a rank that has more batches than the others into an error."""

    def __init__(self, savers: Sequence[Any]) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self._savers, self._has_planned = savers, False
        self.saves_batches = self.saves_epochs = False

    def _meet(self, event: str) -> None:
        tables = parts.among(self.model.weights) if self.model.built else []
        if not tables:
            return
        wait_for_all()
        events = objects.allgather_object(event, name=_NAME)
        other = next((rank for rank, each in enumerate(events) if each != events[0]), None)
        if other:
            raise ValueError(
                f"Rank 0 {events[0]} while rank {other} {events[other]}, but each holds only a "
                f"part of {tables[0]}. Do the same on every rank. For one rank alone, build the "
                "model anew inside `with hvd.whole_tables():`, and load a checkpoint."
            )
        restoring.check(tables, _session(self.model), has_trained=event == _EPOCH_END)

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_planned = False

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """The first batch has built the model."""
        if self._has_planned:
            return
        self._has_planned, keras = True, keras_of(self.model)
        for part in parts.among(self.model.weights)[:1]:
            files = [x for x in self._savers if hasattr(x, "save_weights_only")]
            problems = [
                table_files.format_problem(keras, part, x.filepath, not x.save_weights_only)
                for x in files
            ]
            frequencies = [getattr(each, "save_freq", "epoch") for each in self._savers]
            everyones = objects.allgather_object((problems, frequencies), name=_NAME)
            for problem in filter(None, (x for problems, _ in everyones for x in problems)):
                raise ValueError(problem)
            frequencies = [x for _, theirs in everyones for x in theirs]
            self.saves_epochs = bool(frequencies)
            self.saves_batches = any(each != "epoch" for each in frequencies)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._meet(_EPOCH_END)

    def on_test_begin(self, logs: Any = None) -> None:
        self._meet("begins to evaluate")

    def on_test_end(self, logs: Any = None) -> None:
        self._meet("ends its evaluation")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._meet("begins to predict")

    def on_predict_end(self, logs: Any = None) -> None:
        self._meet("ends its prediction")


class _Bracket(callbacks.Callback):
    """One end of a ``saving_tables`` block."""

    def __init__(self, plan: _InStep, is_end: bool) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self._plan, self._is_end = plan, is_end

    def _act(self, is_needed: bool) -> None:
        if is_needed and self._is_end:
            saving.end()
        elif is_needed:
            saving.begin(_session(self.model))

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self._act(self._plan.saves_batches)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._act(self._plan.saves_epochs)
