"""A model's evaluation on all ranks, with the metrics of the whole set."""

import inspect
from typing import Any, Dict, List, Optional

import numpy as np

from hvd_tf._core import objects
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._keras import metrics, table_callbacks
from hvd_tf._keras.compat import keras_of
from hvd_tf._keras.compat import metrics as metrics_compat
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training import replica_set, variable_marks, variable_values
from hvd_tf._tensorflow.training.equalizer import Equalizer
from hvd_tf._tensorflow.training.metrics import refusal

Logs = Optional[Dict[str, Any]]
_NAME = "<Keras evaluation>"


class _Evaluation:
    """One rank's part. Making it is a collective, and so is ``results``."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._session = None if tf.executing_eagerly() else keras_of(model).session()
        self._own_statistics = self._take_roots_statistics()
        self._keys: List[str] = []  # of the logs
        self._loss = np.zeros(2)  # its weighted sum and the weights', where no metric holds it
        self._state: Optional[metrics.State] = None

    def _take_roots_statistics(self) -> List[Any]:
        """Batch normalization's differ between ranks. Returns the pairs that set them back."""
        weights = self._model.non_trainable_weights if self._model.built else []
        of_metrics = {id(x) for each in self._parts() for x in metrics.variables_of(each)}
        weights = [x for x in map(tf_compat.backing, weights) if id(x) not in of_metrics]
        marks = list(map(variable_marks.broadcast_of, weights))
        shared = {f"weight {i}": x for i, x in enumerate(weights) if marks[i]}
        equalizer = Equalizer(_NAME, 0, self._session)
        roots = equalizer.gather(next((mark.root_rank for mark in marks if mark), None))
        root = next((each for each in roots.values() if each is not None), None)
        if root is None:
            return []
        paired = replica_set.paired(shared)
        own = dict(zip(paired, variable_values.read(list(paired.values()), self._session)))
        return [(paired[x], own[x]) for x in equalizer.equalize(paired, root) if x in paired]

    def _parts(self) -> List[Any]:
        return [x for y in metrics_compat.of_model(self._model) for x in metrics_compat.parts_of(y)]

    def note_batch(self, logs: Dict[str, Any]) -> None:
        self._keys = list(logs)
        if metrics_compat.averages_loss_itself(self._model):
            self._keys = list(self._model.metrics_names)
            self._loss += logs["size"] * np.array([logs["loss"], 1.0])

    def has_batches(self) -> bool:
        return bool(self._keys)

    def end(self) -> None:
        if self.has_batches():
            self._state = metrics.read_state(self._parts(), self._session)
        variable_values.write(self._own_statistics, self._session)

    def results(self) -> Dict[str, Any]:
        """Empty if no rank has seen a batch."""
        group = metrics.Group(self._parts(), self._metrics_results, self._state)
        (results,) = metrics.combine([group], self._session, global_process_set)
        if results is None or not metrics_compat.averages_loss_itself(self._model):
            return _as_floats(results or {})
        loss, weight = np.sum(objects.allgather_object(self._loss, name=_NAME), axis=0)
        return _as_floats({"loss": loss / weight, **results})

    def _metrics_results(self) -> Dict[str, Any]:
        found = {}
        for metric in metrics_compat.of_model(self._model):
            result = metric.result()
            found.update(result if isinstance(result, dict) else {metric.name: result})
        is_own_loss = metrics_compat.averages_loss_itself(self._model)
        keys = [key for key in self._keys if not (key == "loss" and is_own_loss)]
        for key in keys:
            if key not in found:
                raise refusal(key, "test_step logs it, but none of model.metrics has that name")
        return {key: found[key] for key in keys}


def _as_floats(results: Dict[str, Any]) -> Dict[str, Any]:
    return {key: float(x) if np.ndim(x) == 0 else x for key, x in results.items()}


class _Recorder(Callback):
    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self.evaluation: Any = None

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.evaluation.note_batch(logs or {})


def evaluate(model: Any, x: Any = None, y: Any = None, **kwargs: Any) -> Dict[str, Any]:
    """Runs ``model.evaluate`` on each rank's share, and returns the metrics of the whole set.

    Args:
        model: A compiled model, the same on every rank.
        x, y: This rank's share, of any size. It may be empty, or None. With a ``ShardedEmbedding``,
            all ranks need the same number of batches.
        **kwargs: The other arguments of ``model.evaluate``.

    Returns:
        The loss and the metrics by name, the same on every rank.

    Raises:
        ValueError: On every rank: a metric's state is not a sum, or no rank has an example.

    Example:
        >>> auc = hvd.evaluate(model, this_ranks_x, this_ranks_y)["auc"]
    """
    _check_has_test_callbacks(model)
    table_callbacks.check_shares(model, _is_empty(x))
    recorder = _Recorder()
    evaluation = recorder.evaluation = _Evaluation(model)
    kwargs["callbacks"] = [*(kwargs.get("callbacks") or []), recorder]
    try:
        if not _is_empty(x):
            model.evaluate(x, y, **kwargs)
    except ValueError as error:
        if evaluation.has_batches() or not metrics_compat.says_no_data(error):
            raise
    finally:
        evaluation.end()
    results = evaluation.results()
    if not results:
        raise ValueError("hvd.evaluate has no example on any rank.")
    return results


def _is_empty(x: Any) -> bool:
    """Only Keras can tell of a dataset or a generator."""
    arrays = [each for each in tf.nest.flatten(x) if each is not None]
    return all(hasattr(each, "shape") and tuple(each.shape)[:1] == (0,) for each in arrays)


def _check_has_test_callbacks(model: Any) -> None:
    if "callbacks" not in inspect.signature(model.evaluate).parameters:
        raise ValueError("Keras before 2.3 has no metric state to combine. Use tf.keras.")


class CombineMetricsCallback(_Recorder):
    """Gives each epoch's ``val_`` logs the values of all ranks' validation data together.

    List it before the callbacks that read them. A rank with no examples passes no
    ``validation_data``.

    Raises:
        ValueError: On every rank: a metric's state is not a sum, or the callback was given to
            ``model.evaluate``, whose result no callback can change. Use ``hvd.evaluate`` there.

    Example:
        >>> callbacks = [hvd.callbacks.CombineMetricsCallback(), early_stopping]
        >>> model.fit(data, validation_data=this_ranks_share, callbacks=callbacks)
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_in_epoch = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        _check_has_test_callbacks(self.model)
        self._is_in_epoch, self.evaluation = True, None

    def on_test_begin(self, logs: Logs = None) -> None:
        if not self._is_in_epoch:
            raise ValueError(
                "CombineMetricsCallback is for fit. In place of model.evaluate(x, y), call "
                "hvd.evaluate(model, x, y)."
            )
        self.evaluation = _Evaluation(self.model)

    def on_test_end(self, logs: Logs = None) -> None:
        self.evaluation.end()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        evaluation, self.evaluation, self._is_in_epoch = self.evaluation, None, False
        if evaluation is None:  # other ranks may have validated
            evaluation = _Evaluation(self.model)
            evaluation.end()
        results = evaluation.results()
        if logs is not None:
            logs.update({f"val_{key}": value for key, value in results.items()})
