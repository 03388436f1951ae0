"""The callbacks that keep ranks in step."""

from typing import Any, Dict, List, Optional

import numpy as np

from hvd_tf._core import objects
from hvd_tf._core.training import replicas
from hvd_tf._keras import compat, distributed
from hvd_tf._keras.compat import keras
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops.reducer import placed_on
from hvd_tf._tensorflow.training import variables
from hvd_tf._tensorflow.training.replicas import check_replicas

Logs = Optional[Dict[str, Any]]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Gives every rank the root's model and optimizer, before the first step.

    A model that is only built by its first batch gets them after that batch.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.broadcast_done = False
        self._supports_tf_logs = True
        self._local: List[Any] = []
        if local_variables is not None:
            is_one = tf_compat.is_variable(local_variables) or not hasattr(
                local_variables, "__iter__"
            )
            for variable in [local_variables] if is_one else local_variables:
                self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable, and the optimizer's state for it, as it is on each rank."""
        if not tf_compat.is_variable(var):
            raise ValueError(f"local_variables must be variables, not {var!r}.")
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        # A rank that has loaded a checkpoint may be built while the others are not.
        if not self.broadcast_done and all(
            objects.allgather_object(bool(self.model.built), name="built")
        ):
            if tf.executing_eagerly():
                compat.build(self.model.optimizer, self.model.trainable_weights)
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()

    def _broadcast(self) -> None:
        optimizer = self.model.optimizer
        if tf.executing_eagerly():
            lists = [self.model.weights, compat.variables_of(optimizer)]
        else:
            lists = [v1.global_variables()]
        shared = without_local(lists, self.model, self._local)
        with placed_on(self.device):
            op = variables.broadcast_variables(shared, self.root_rank)
        if op is not None:
            compat.run(op)
        self.broadcast_done = True


def without_local(lists: List[List[Any]], model: Any, local: List[Any]) -> List[Any]:
    """Leaves out the variables that are local here or to the optimizer, and their slots."""
    inner = compat.innermost(model.optimizer)
    state = distributed.state_of(inner)
    local = local + [
        weight for weight in model.weights if state and state.exchange.is_local(weight)
    ]
    skipped = {
        id(each) for variable in local for each in [variable, *compat.slots_of(inner, variable)]
    }
    return [variable for each in lists for variable in each if id(variable) not in skipped]


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Replaces each numeric log with its mean over the ranks that have it, when an epoch ends.

    List it before the callbacks that read metrics.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        mine = {key: np.asarray(x) for key, x in logs.items() if np.asarray(x).dtype.kind in "biuf"}
        everyones = objects.allgather_object(mine, name="metrics")
        for key in mine:
            mean = np.mean([each[key] for each in everyones if key in each], 0, np.float64)
            logs[key] = mean.astype(keras.backend.floatx())


class CheckReplicasCallback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Fails on every rank if the trainable weights differ, after the first batch and every so many.

    List it after ``BroadcastGlobalVariablesCallback``.
    """

    def __init__(self, every_n_steps: int = 100) -> None:
        super().__init__()
        self._schedule = replicas.Schedule(every_n_steps)
        self._supports_tf_logs = True
        self._check: Any = None  # in graph mode

    def on_train_begin(self, logs: Logs = None) -> None:
        self._check = None

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._schedule.is_due():
            return
        if self._check is None:
            state = distributed.state_of(compat.innermost(self.model.optimizer))
            shared = without_local([self.model.trainable_weights], self.model, [])
            self._check = check_replicas(
                shared, *([state.exchange.options.process_set] if state else [])
            )
        if self._check is not None:
            compat.run(self._check)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    """Keeps the best model. Assign ``filepath`` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Any = "epoch",
    ) -> None:
        any_valid_path = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(any_valid_path, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None
