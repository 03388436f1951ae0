"""Hands a ``fit`` over to the next attempt, under ``hvdrun --max-restarts``.

The state is marked before each step, once the callbacks have run, and at each epoch's end, before
they do. The latter mark stands until a step of the next epoch is done: only that shows that rank 0
has not been lost while it saved. A resumed ``fit`` then runs the epoch's end again.
"""

import functools
import inspect
import sys
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from hvd_tf._core import job
from hvd_tf._core.restarts import handover, inputs, position
from hvd_tf._core.restarts.handover import Obstacle
from hvd_tf._keras import replica_check, replication
from hvd_tf._keras.callback_state import Attributes, CallbackState, changes
from hvd_tf._keras.compat import fitting, keras_of, optimizers
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._keras.elastic_state import is_in_update
from hvd_tf._keras.skipping import Skipper
from hvd_tf._keras.subclassing import reducer_of
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training import variable_values, whole_steps

_OWNER = "its first fit"


class _Mark(NamedTuple):
    epoch: int
    batches: int  # done in that epoch
    values: Dict[int, np.ndarray]  # by the variables' places
    attributes: Attributes
    has_begun: bool = False  # whether the callbacks have prepared the next step
    metrics: Sequence[np.ndarray] = ()
    logs: Optional[Dict[str, Any]] = None
    contents: Optional[Attributes] = None  # of the callbacks' lists and dicts


class _Contents(NamedTuple):
    mark: _Mark
    wanted: position.Expectation
    plan: Tuple[Any, ...]  # the epochs, and the steps in each


def fit(inner: fitting.Fit, model: Any, arguments: fitting.Arguments, local: Sequence[Any]) -> Any:
    """``local`` are the variables that the broadcast leaves out."""
    try:
        return _Training(model, arguments, local).fit(inner)
    except Exception as error:
        if handover.has_lost_peer():
            handover.stop(str(error))
        raise


class _Training:
    def __init__(self, model: Any, arguments: fitting.Arguments, local: Sequence[Any]) -> None:
        self._model, self._arguments, self._local = model, arguments, local
        data = arguments["x" if "x" in arguments else "generator"]
        self._callbacks = CallbackState(arguments["callbacks"], ignored=[model, data])
        self._position = position.at(sys._getframe(), is_deep=False)
        self._received = handover.claim(_OWNER)  # until its values have been loaded
        self._pending: Optional[_Mark] = None  # to be loaded again before the first step
        self._obstacle = self._find_obstacle()

        self._variables: List[Any] = []
        self._early: Optional[List[int]] = None  # the places of those that a failed step changes
        self._mark: Optional[_Mark] = None
        self._previous: Optional[_Mark] = None
        self._epoch = self._batches = self._passes = 0
        self._logs: Any = None
        self._is_in_step = self._has_stepped = self._is_in_epoch = self._has_told = False
        self._accumulates = False

    def _find_obstacle(self) -> Optional[str]:
        model = self._model
        reducer = reducer_of(model.optimizer)
        if reducer is None:
            return "the model's optimizer is not a Keras optimizer in a DistributedOptimizer"
        if not fitting.can_skip(model):
            return f"the fit of TensorFlow {tf.__version__} cannot start within an epoch"
        ours = optimizers.innermost(model.optimizer)
        if fitting.has_own_step(model):
            for name, value in vars(model).items():
                if optimizers.is_optimizer(value) and optimizers.innermost(value) is not ours:
                    return f"the model has a further optimizer, {name!r}"
        return whole_steps.obstacle(reducer.options)

    def fit(self, inner: fitting.Fit) -> Any:
        handover.hold(self._snapshot)
        if self._obstacle:
            if self._received:
                handover.stop(refusal=self._obstacle)
            return inner(self._arguments)
        callbacks = [_First(self), *self._arguments["callbacks"], _Last(self)]
        arguments = {**self._arguments, "callbacks": callbacks}
        try:
            if self._received is None:
                return inner(arguments)
            return self._resume(inner, arguments, self._received.snapshot.contents.mark)
        except Exception as error:
            if self._is_in_step and "Horovod has been shut down" not in str(error):
                self._obstacle = f"a step has failed with {type(error).__name__}"
            raise

    def _resume(self, inner: fitting.Fit, arguments: fitting.Arguments, mark: _Mark) -> Any:
        data = arguments["x" if "x" in arguments else "generator"]
        epochs = max(0, mark.epoch - arguments["initial_epoch"])
        earlier = epochs * (arguments["steps_per_epoch"] or 0)  # batches of the earlier epochs
        if inspect.isgenerator(data):
            inputs.skip(functools.partial(next, data, None), earlier)
        if not fitting.is_endless(self._model, data):
            earlier = 0

        def on_end() -> None:
            self._load(mark)
            self._received, self._pending = None, mark if mark.has_begun else None
            self._batches, self._logs, self._has_stepped = mark.batches, mark.logs, True

        skipper = Skipper(mark.batches, on_end, lambda drop: inputs.skip(drop, earlier), mark.logs)
        return skipper.fit(inner, self._model, {**arguments, "initial_epoch": mark.epoch})

    def begin(self, params: Dict[str, Any]) -> None:
        self._plan = params.get("epochs"), params.get("steps"), params.get("samples")
        self._callbacks.begin()
        if self._received:
            mark, wanted, plan = self._received.snapshot.contents
            problem = None
            if self._received.rank == job.rank():
                problem = position.difference(wanted, self._position)
                if plan != self._plan:
                    problem = "the script has given fit other numbers of epochs or steps"
            handover.settle(problem)
            if fitting.is_symbolic(self._model):  # whose skipped batches are evaluated
                self._load(mark)

    def _list_variables(self) -> None:
        """``fit`` may build the model and the optimizer only in its first step."""
        model = self._model
        weights = list(filter(tf_compat.is_variable, model.weights))
        self._variables = weights + optimizers.variables_of(model.optimizer)
        if len(replication.without_local(weights, model, self._local)) < len(weights):
            self._obstacle = "each rank has variables of its own"
        reducer: Any = reducer_of(model.optimizer)
        self._replicas = replica_check.replicas_of(model.optimizer, reducer.exchange)
        self._accumulates = whole_steps.takes_steps_alone(reducer.options)
        self._early = None
        if whole_steps.reduces_first(reducer.options) and fitting.has_plain_step(model):
            early = {id(each) for each in fitting.moving_weights(model)}
            if optimizers.is_symbolic(model.optimizer):  # whose counters wait for no gradient
                early.update(id(x) for x in self._variables[len(weights) :] if not len(x.shape))
            self._early = [i for i, each in enumerate(self._variables) if id(each) in early]

    def _session(self) -> Any:
        return keras_of(self._model).session() if fitting.is_symbolic(self._model) else None

    def _read(self, variables: Sequence[Any]) -> List[np.ndarray]:
        values = variable_values.read(variables, self._session()) if variables else []
        return [value.copy() for value in values]

    def _values(self, places: Optional[Sequence[int]] = None) -> Dict[int, np.ndarray]:
        places = range(len(self._variables)) if places is None else places
        return dict(zip(places, self._read([self._variables[i] for i in places])))

    def _load(self, mark: _Mark) -> None:
        self._list_variables()
        values = [mark.values[i] for i in range(len(mark.values))]
        if not _fit_together(self._variables, values):
            handover.stop(refusal="the model or its optimizer is not built as it was")
        pairs = list(zip(self._variables, values))
        metrics = fitting.metric_variables(self._model)
        if _fit_together(metrics, mark.metrics):  # Keras 2 makes them in its first step
            pairs += zip(metrics, mark.metrics)
        variable_values.write(pairs, self._session())
        self._callbacks.load(mark.attributes, mark.contents or {})

    def _may_mark(self) -> bool:
        """A lost rank's own steps go with it, so an update or a round is taken again whole."""
        is_between_updates = not (self._accumulates and is_in_update(self._model))
        return self._has_stepped and not self._obstacle and is_between_updates

    def begin_epoch(self, epoch: int) -> None:
        if self._received and epoch != self._received.snapshot.contents.mark.epoch:
            handover.stop(refusal="another callback chooses the first epoch")
        self._epoch, self._batches, self._is_in_epoch = epoch, 0, True

    def before_step(self) -> None:
        if self._pending:  # undoes what the callbacks have done for the second time
            self._load(self._pending)
            self._pending = None
        if self._batches and self._may_mark():
            values, self._passes = self._values(self._early), self._replicas.schedule[0]
            self._previous = self._mark
            attributes = self._callbacks.attributes()
            self._mark = _Mark(self._epoch, self._batches, values, attributes, True)
        self._is_in_step = True

    def after_step(self, batch: int, logs: Any) -> None:
        self._batches, self._logs, self._is_in_step = batch + 1, logs, False
        if not self._has_stepped:
            self._list_variables()
            self._has_stepped = True
        if self._previous and not self._has_told:
            self._has_told = True
            handover.note_progress()

    def end_epoch(self) -> None:
        is_due, self._is_in_epoch, self._is_in_step = self._is_in_epoch, False, False
        if self._model.stop_training and is_due:
            self._obstacle = "fit was stopped within an epoch"
        if is_due and self._may_mark():
            metrics = self._read(fitting.metric_variables(self._model))
            logs = {name: np.asarray(value)[()] for name, value in (self._logs or {}).items()}
            state = self._epoch, self._batches, self._values(), self._callbacks.attributes()
            try:
                mark = _Mark(*state, False, metrics, logs, self._callbacks.contents())
                self._previous, self._mark = self._mark, mark
            except Obstacle as obstacle:
                self._obstacle = str(obstacle)

    def _snapshot(self) -> Optional[handover.Snapshot]:
        if self._obstacle:
            raise Obstacle(self._obstacle)
        mark = self._latest_mark()
        if mark is None:
            return None
        rest = [i for i in range(len(self._variables)) if i not in mark.values]
        attributes = self._callbacks.changed(mark.attributes)
        if mark.contents is None:
            is_current = self._is_in_step and mark[:2] == (self._epoch, self._batches)
            mark = mark._replace(contents=self._callbacks.contents(may_copy=is_current))
        mark = mark._replace(values={**self._values(rest), **mark.values}, attributes=attributes)
        wanted = position.expected(self._position, self._position)
        label = f"batch {mark.batches} of epoch {mark.epoch + 1}"
        steps = (mark.epoch << 32) + mark.batches
        return handover.Snapshot(_OWNER, steps, label, _Contents(mark, wanted, self._plan))

    def _latest_mark(self) -> Optional[_Mark]:
        mark = self._mark
        if mark is None or len(mark.values) == len(self._variables):
            return mark
        # The optimizer counts a step once all its gradients are reduced. A check may follow it.
        if self._replicas.schedule[0] == self._passes:
            return mark
        # That step is done, and a collective after it has failed, so some callbacks have not run.
        moving = self._previous and changes(self._previous.attributes, mark.attributes)
        if moving and self._previous and self._previous.epoch == mark.epoch:
            raise Obstacle(f"{min(moving)[0]} counts in Python, and was cut off between two steps")
        return _Mark(mark.epoch, mark.batches + 1, {}, self._callbacks.attributes())


def _fit_together(variables: Sequence[Any], values: Sequence[np.ndarray]) -> bool:
    return [tuple(x.shape) for x in variables] == [value.shape for value in values]


class _Hooks(Callback):
    def __init__(self, training: _Training) -> None:
        super().__init__()
        self._training, self._supports_tf_logs = training, True


class _First(_Hooks):
    """Runs before the script's callbacks."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._training.begin_epoch(epoch)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self._training.after_step(batch, logs)

    def on_test_begin(self, logs: Any = None) -> None:  # before validation resets the metrics
        self._training.end_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._training.end_epoch()


class _Last(_Hooks):
    """Runs after them."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._training.begin(self.params)

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._training.before_step()
