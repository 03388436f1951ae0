"""The callbacks that set the learning rate."""

from typing import Any, Dict, Optional

from hvd_tf._core import job
from hvd_tf._keras.compat import Keras, keras_of, optimizers
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._tensorflow.compat import is_variable

Logs = Optional[Dict[str, Any]]


class LearningRateScheduleCallback(Callback):
    """Sets the rate to ``initial_lr * multiplier(epoch)`` from ``start_epoch`` to ``end_epoch``.

    Args:
        initial_lr: The rate that ``multiplier`` scales.
        multiplier: A function of the epoch. A number c means ``c ** (epoch - start_epoch)``.
        start_epoch: The first epoch in which the rate is set.
        end_epoch: The first epoch in which it no longer is. By default there is none.
        staircase: Whether the rate changes once an epoch. Otherwise it changes with each batch,
            and ``multiplier`` gets a fractional epoch.
        momentum_correction: Whether the momentum is scaled along when the rate changes.
        steps_per_epoch: Needed without ``staircase``, if Keras does not know the data's length.

    Raises:
        ValueError: ``initial_lr`` is None. When training begins: the optimizer has a
            ``LearningRateSchedule``, or the length of an epoch is needed and unknown.

    Example:
        >>> decay = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.9, start_epoch=5)
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: Any,
        start_epoch: int = 0,
        end_epoch: Optional[int] = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: Optional[int] = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required, and was None.")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch: Any = steps_per_epoch
        self.current_epoch, self._is_new_epoch = 0, True
        self._supports_tf_logs = True
        self._usual_momentum: Optional[float] = None

    @property
    def _optimizer(self) -> Any:
        return optimizers.innermost(self.model.optimizer)

    @property
    def _keras(self) -> Keras:
        return keras_of(self.model)

    def _rate(self) -> float:
        return self._keras.get_value(optimizers.rate_of(self._optimizer))

    def on_train_begin(self, logs: Logs = None) -> None:
        if optimizers.has_schedule(self._optimizer):
            raise ValueError(
                f"{type(self).__name__} sets the learning rate, but the optimizer already has a "
                "LearningRateSchedule. Give it a number, or leave this callback out."
            )
        if not self.staircase and not self.steps_per_epoch:
            given = self.params
            self.steps_per_epoch = given.get("steps") or (given.get("samples") or 0) // (
                given.get("batch_size") or 1
            )
            if not self.steps_per_epoch:
                raise ValueError(
                    "The length of an epoch is unknown. Give the callback steps_per_epoch."
                )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch, self._is_new_epoch = epoch, True

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # A resumed epoch does not begin with batch 0.
        epoch, is_first, self._is_new_epoch = self.current_epoch, self._is_new_epoch, False
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self.steps_per_epoch))
        elif is_first or batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._usual_momentum is not None:
            self._keras.set_value(self._optimizer.momentum, self._usual_momentum)
            self._usual_momentum = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _set_rate(self, rate: float) -> None:
        optimizer = self._optimizer
        old_rate = self._rate()
        self._keras.set_value(optimizers.rate_of(optimizer), rate)
        if not self.momentum_correction or not hasattr(optimizer, "momentum") or old_rate == 0:
            return
        if is_variable(optimizer.momentum):
            self._usual_momentum = self._keras.get_value(optimizer.momentum)
            self._keras.set_value(optimizer.momentum, self._usual_momentum * rate / old_rate)
        else:  # The momentum is a constant in the traced step, so scale the buffers instead.
            for buffer in optimizers.momentum_buffers(optimizer):
                buffer.assign(buffer * (rate / old_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate, batch by batch, from ``initial_lr / size()`` to ``initial_lr``.

    Args:
        initial_lr: The rate at the end of the warm-up.
        warmup_epochs: How many epochs the warm-up takes.
        momentum_correction: Whether the momentum is scaled along when the rate changes.
        steps_per_epoch: Needed if Keras does not know the data's length.
        verbose: If positive, rank 0 prints a line when the warm-up ends.

    Raises:
        ValueError: As for ``LearningRateScheduleCallback``.

    Example:
        >>> warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1 * hvd.size(), warmup_epochs=3)
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: Optional[int] = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self.steps_per_epoch) / warmup_epochs
            return (1 + done * (job.size() - 1)) / job.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose > 0 and job.rank() == 0:
            rate = self._rate()
            print(f"\nEpoch {epoch + 1}: finished gradual learning rate warmup to {rate:g}.")
