"""The callbacks with which ``model.fit`` keeps an elastic job's state."""

import math
from typing import Any

from hvd_tf._keras.callbacks import Logs
from hvd_tf._keras.compat.callbacks import Callback


class _StateCallback(Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self._supports_tf_logs = True


class CommitStateCallback(_StateCallback):
    """Commits after every so many batches, and after each epoch.

    A commit waits until the other callbacks have run, so its counters match its weights.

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
        if self._is_due:
            self._is_due = False
            self.state.commit()

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches, self._is_due = 0, False

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._commit_if_due()

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        self._is_due = self._batches % self.batches_per_commit == 0

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._is_due = True

    def on_train_end(self, logs: Logs = None) -> None:
        self._commit_if_due()


class _EndOfEpoch:
    """A ``stop_training`` that ends only the epoch, for which Keras has no other way.

    Keras tests that flag after each batch, and again before validating or starting an epoch. So
    this is true only once.
    """

    def __init__(self) -> None:
        self._is_unread = True

    def __bool__(self) -> bool:
        was_unread, self._is_unread = self._is_unread, False
        return was_unread


class UpdateBatchStateCallback(_StateCallback):
    """Keeps ``state.batch`` at the number of batches that this epoch has done, across resets.

    A resumed epoch ends after the batches that it had left.

    Args:
        state: It must have the attribute ``batch``.

    Example:
        >>> model.fit(data, callbacks=[hvd.elastic.UpdateBatchStateCallback(state), commit])
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.params.get("steps")
        if not self._steps and self.params.get("samples") and self.params.get("batch_size"):
            self._steps = math.ceil(self.params["samples"] / self.params["batch_size"])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._done_before = self.state.batch
        if self.params.get("steps"):
            self.params["steps"] = max(1, self._steps - self.state.batch)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = self._done_before + batch + 1
        is_complete = self._done_before and self._steps and self.state.batch >= self._steps
        if is_complete and not self.model.stop_training:
            self.model.stop_training = _EndOfEpoch()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0
        if isinstance(self.model.stop_training, _EndOfEpoch):
            self.model.stop_training = False


class UpdateEpochStateCallback(_StateCallback):
    """Keeps ``state.epoch`` at the number of epochs done. Pass ``epochs=total - state.epoch``.

    Args:
        state: It must have the attribute ``epoch``.

    Example:
        >>> model.fit(data, epochs=10 - state.epoch, callbacks=[UpdateEpochStateCallback(state)])
    """

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
