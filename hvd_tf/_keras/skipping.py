"""Starts the first epoch of a ``fit`` after the batches that an earlier one has trained on."""

import contextlib
from typing import Any, Callable, Dict, Optional

from hvd_tf._keras.compat import fitting
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._tensorflow.training.sharding import replaced

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class Skipper(Callback):
    """Keras runs those batches, but they are only read, and the script's callbacks see none.

    ``on_start`` gets a function that drops one batch. ``on_end`` follows the last one, before any
    other callback runs. ``logs`` are those of the last batch, if they are known.
    """

    def __init__(
        self,
        batches: int,
        on_end: Callable[[], None] = lambda: None,
        on_start: Callable[[Callable[[], None]], None] = lambda drop: None,
        logs: Optional[Dict[str, Any]] = None,
    ) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self.batches, self._on_start, self._on_end = batches, on_start, on_end
        self._logs: Any = logs or {}
        self._batch = self._dropped = 0
        self._muting: Optional[contextlib.ExitStack] = None
        self._is_over = False

    def fit(self, fit: fitting.Fit, model: Any, arguments: fitting.Arguments) -> Any:
        self._others = list(arguments["callbacks"])
        try:
            with fitting.steps_through(model, self._step):
                return fit({**arguments, "callbacks": [self, *self._others]})
        finally:
            if self._muting:
                self._muting.close()

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batch = batch
        if batch >= self.batches:
            self._end()
        elif not (self._is_over or self._muting):
            self._muting = contextlib.ExitStack()
            silent = dict.fromkeys(_BATCH_HOOKS, lambda *args, **kwargs: None)
            for callback in self._others:
                self._muting.enter_context(replaced(callback, silent))

    def _step(self, train: Any, data: Any) -> Any:
        if self._is_over or not self._muting:
            return train(data)
        model = self.model
        if not self._dropped:
            self._on_start(lambda: fitting.drop_batch(model, data))
        count = min(fitting.steps_per_call(model), self.batches - self._batch)
        if fitting.is_symbolic(model) and not self._dropped:
            self._logs = fitting.evaluate_batch(model, data)
        else:
            for _ in range(count):
                fitting.drop_batch(model, data)
        self._dropped += count
        if self._dropped >= self.batches:  # now, since Keras may read the epoch's metrics next
            self._report_end()
        return self._logs if fitting.is_symbolic(model) else dict(self._logs)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._muting and not self._dropped:
            raise RuntimeError("This fit cannot resume in an epoch: it has its own train function.")

    def on_test_begin(self, logs: Any = None) -> None:
        if self._muting:
            self._end()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end()

    def _end(self) -> None:
        if not self._is_over:
            if self._muting:
                self._muting.close()
            self._is_over, self._muting = True, None
            self._report_end()

    def _report_end(self) -> None:
        on_end, self._on_end = self._on_end, lambda: None
        on_end()
