"""The callbacks with which ``model.fit`` keeps an elastic job's state."""

import math
import warnings
from typing import Any, Optional

from hvd_tf._keras.callbacks import Logs
from hvd_tf._keras.compat import fitting
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._keras.elastic_state import is_in_update
from hvd_tf._keras.skipping import Skipper


class _StateCallback(Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self._supports_tf_logs = True


class CommitStateCallback(_StateCallback):
    """Commits after every so many batches, and after each epoch.

    A commit waits until the other callbacks have run, so its counters match its weights. With
    ``backward_passes_per_step`` or ``sync_every``, it also waits for the update's or round's end.

    Args:
        state: The job's state.
        batches_per_commit: Counted from the start of each ``fit``.

    Raises:
        ValueError: ``batches_per_commit`` is not positive.

    Example:
        >>> model.fit(data, callbacks=[hvd.elastic.CommitStateCallback(state, 10)])
    """

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit!r}.")
        super().__init__(state)
        self.batches_per_commit = batches_per_commit
        self._batches, self._is_due = 0, False

    def _commit_if_due(self) -> None:
        if self._is_due and not is_in_update(self.model):
            self._is_due = False
            self.state.commit()

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches, self._is_due = 0, False

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._commit_if_due()

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        self._is_due |= self._batches % self.batches_per_commit == 0

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._is_due = True

    def on_train_end(self, logs: Logs = None) -> None:
        self._commit_if_due()


class _ResumingCallback(_StateCallback, fitting.FitWrapper):
    """Makes ``fit`` start where one attribute of the state says."""

    _attribute: str

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        fitting.enable_wrappers()
        self._is_around_fit = False

    def on_train_begin(self, logs: Logs = None) -> None:
        was_around_fit, self._is_around_fit = self._is_around_fit, False
        if getattr(self.state, self._attribute) and not was_around_fit:
            warnings.warn(
                f"This fit counts from {self._attribute} 0, and not from the state's. Make "
                f"{type(self).__name__} before the call of fit, and pass it in a plain list.",
                stacklevel=2,
            )


class UpdateBatchStateCallback(_ResumingCallback):
    """Keeps ``state.batch`` at the number of batches that this epoch has done, across resets.

    A resumed epoch reads past that many batches, and trains on the rest.

    Args:
        state: It must have the attribute ``batch``.

    Example:
        >>> model.fit(data, callbacks=[hvd.elastic.UpdateBatchStateCallback(state), commit])
    """

    _attribute = "batch"
    _skipper: Optional[Skipper] = None

    def around_fit(self, fit: fitting.Fit, model: Any, arguments: fitting.Arguments) -> Any:
        self._is_around_fit, self._skipper = True, None
        if not (self.state.batch and fitting.can_skip(model)):
            return fit(arguments)
        self._skipper = Skipper(self.state.batch)
        return self._skipper.fit(fit, model, arguments)

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        steps = self.params.get("steps")
        if not steps and self.params.get("samples") and self.params.get("batch_size"):
            steps = math.ceil(self.params["samples"] / self.params["batch_size"])
        if self._skipper and steps:  # more workers may mean fewer steps, and the logs need one
            self._skipper.batches = min(self._skipper.batches, steps - 1)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_ResumingCallback):
    """Keeps ``state.epoch`` at the number of epochs done. Pass ``epochs=total - state.epoch``.

    Unless ``fit`` is given an ``initial_epoch``, it numbers its epochs from ``state.epoch`` on.

    Args:
        state: It must have the attribute ``epoch``.

    Example:
        >>> model.fit(data, epochs=10 - state.epoch, callbacks=[UpdateEpochStateCallback(state)])
    """

    _attribute = "epoch"

    def around_fit(self, fit: fitting.Fit, model: Any, arguments: fitting.Arguments) -> Any:
        self._is_around_fit, done = True, self.state.epoch
        if arguments["initial_epoch"]:
            return fit(arguments)
        return fit({**arguments, "initial_epoch": done, "epochs": done + arguments["epochs"]})

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
