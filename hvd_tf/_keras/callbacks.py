"""The callbacks that keep ranks in step."""

from typing import Any, Dict, List, Optional

import numpy as np

from hvd_tf._core import objects
from hvd_tf._core.bootstrap import progress
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.restarts import handover
from hvd_tf._core.training import replicas
from hvd_tf._keras import batch_norm, replication, restarts, round_ends
from hvd_tf._keras.compat import fitting, keras, keras_of, keras_of_class, models
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._keras.elastic_state import synced_models
from hvd_tf._keras.subclassing import reducer_of
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.ops.reducer import placed_on
from hvd_tf._tensorflow.training.replicas import check_replicas

Logs = Optional[Dict[str, Any]]

if handover.is_on():
    fitting.enable_wrappers()


class BroadcastGlobalVariablesCallback(fitting.FitWrapper):
    """Gives every rank the root's model and optimizer, before the first step.

    It broadcasts only once. With ``run_eagerly``, in graph mode or before TensorFlow 2.4, a model
    that no rank has built yet gets them after its first batch.

    Args:
        root_rank: The rank whose values all ranks get.
        device: The device of the broadcast. By default TensorFlow chooses.
        local_variables: A variable or several that keep each rank's own value.

    Raises:
        ValueError: ``local_variables`` holds something that is not a variable. When training
            begins: the ranks' optimizers differ in ``op`` or ``backward_passes_per_step``.
        tf.errors.FailedPreconditionError: When training begins: the ranks' models differ.

    Example:
        >>> model.fit(data, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.broadcast_done = False
        self._supports_tf_logs = True
        self._local: List[Any] = []
        if handover.is_on():  # for a Keras that was imported after this module
            fitting.enable_wrappers()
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

    def around_fit(self, fit: fitting.Fit, model: Any, arguments: fitting.Arguments) -> Any:
        if handover.is_on():
            return restarts.fit(fit, model, arguments, self._local)
        return fit(arguments)

    def on_train_begin(self, logs: Logs = None) -> None:
        # An elastic state has done it, and a new worker would broadcast without the survivors.
        self.broadcast_done |= progress.syncs() > 0 and self.model in synced_models
        if not self.broadcast_done:
            batch_norm.check_layers(self.model)
            replication.check_options(self.model)
            replication.broadcast_vocabularies(self.model, self.root_rank)
            if replication.build_like_peers(self.model):
                self._broadcast()
            else:
                models.when_built_by_fit(self.model, self._broadcast)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()

    def _broadcast(self) -> None:
        with placed_on(self.device):
            replication.broadcast(self.model, self.root_rank, self._local)
        self.broadcast_done = True


class MetricAverageCallback(Callback):
    """Replaces each numeric log with its mean over the ranks that have it, when an epoch ends.

    List it before the callbacks that read metrics.

    Args:
        device: Has no effect, since the logs are not tensors.

    Example:
        >>> model.fit(data, callbacks=[hvd.callbacks.MetricAverageCallback(), early_stopping])
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        mine = {key: np.asarray(x) for key, x in logs.items() if np.asarray(x).dtype.kind in "biuf"}
        everyones = objects.allgather_object(mine, name=replication.key(self.model, "metrics"))
        for key in mine:
            mean = np.mean([each[key] for each in everyones if key in each], 0, np.float64)
            logs[key] = mean.astype(keras_of(self.model).float_type())


class CheckReplicasCallback(Callback):
    """Fails on every rank if the trainable weights differ, after the first batch and every so many.

    List it after ``BroadcastGlobalVariablesCallback``.

    Args:
        every_n_steps: How many batches lie between two checks.

    Raises:
        ValueError: ``every_n_steps`` is not a positive integer.
        tf.errors.InvalidArgumentError: While training: the replicas differ. It names the weights.

    Example:
        >>> model.fit(data, callbacks=[broadcast, hvd.callbacks.CheckReplicasCallback(1000)])
    """

    def __init__(self, every_n_steps: int = 100) -> None:
        super().__init__()
        self._schedule, self._every_n_steps = replicas.Schedule(every_n_steps), every_n_steps
        self._supports_tf_logs = True
        self._check: Any = None  # the op, in graph mode; an eager check runs at once
        self._syncs = progress.syncs()

    def on_train_begin(self, logs: Logs = None) -> None:
        self._check = None
        if self._syncs != progress.syncs():  # a new elastic worker counts from its own start
            self._schedule, self._syncs = replicas.Schedule(self._every_n_steps), progress.syncs()

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._schedule.is_due():
            return
        round_ends.finish(self.model)
        if self._check is None:
            reducer = reducer_of(self.model.optimizer)
            shared = replication.without_local(self.model.trainable_weights, self.model, [])
            ranks = reducer.options.process_set if reducer else global_process_set
            self._check = check_replicas(shared, ranks)
        if self._check is not None:
            keras_of(self.model).run(self._check)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    """Keras' ``ModelCheckpoint`` with ``save_best_only=True``. Give it to one rank only.

    Args:
        monitor: The metric that decides which model is best.
        verbose: If 1, a line is printed at each decision.
        save_weights_only: Whether to leave out the architecture and the optimizer.
        mode: "min", "max", or "auto" to go by the metric's name.
        save_freq: "epoch", or a number of batches.

    Raises:
        ValueError: Keras does not know ``save_freq``. The standalone Keras knows only "epoch".

    Example:
        >>> best = hvd.callbacks.BestModelCheckpoint("val_loss")
        >>> best.filepath = "best.keras"  # required before training
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Any = "epoch",
    ) -> None:
        any_valid_path = "best.weights.h5" if save_weights_only else "best.keras"
        self._arguments = (any_valid_path, monitor, verbose, True, save_weights_only, mode)
        super().__init__(*self._arguments, save_freq)
        self.filepath = None

    def set_model(self, model: Any) -> None:
        """For a model of another Keras, it becomes the ``ModelCheckpoint`` of that one."""
        family = keras_of(model)
        family.check_backend()
        if family == keras_of_class(keras.Model):
            return super().set_model(model)
        if type(self) is not BestModelCheckpoint:
            raise TypeError(
                f"{type(self).__name__} derives from the ModelCheckpoint of tf.keras, but the "
                f"model is from {family.package}. Derive it from the ModelCheckpoint there."
            )
        if family.is_standalone and self.save_freq != "epoch":
            raise ValueError(f"The standalone Keras cannot take save_freq={self.save_freq!r}.")
        frequency = [] if family.is_standalone else [self.save_freq]
        native = family.module("callbacks").ModelCheckpoint(*self._arguments, *frequency)
        native.filepath = self.filepath
        self.__class__, self.__dict__ = type(native), vars(native)
        self.set_model(model)
