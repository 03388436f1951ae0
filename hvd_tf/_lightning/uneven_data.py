"""Lets the workers have different numbers of batches, as streams often do."""

from typing import TYPE_CHECKING, Any, Dict

import hvd_tf.torch as hvd
from hvd_tf._lightning import compat

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = object  # see compat.OfEitherPackage


class JoinAfterBatches(compat.OfEitherPackage, Callback):
    """Comes first, so that validation, checkpoints and all hooks see the trained weights."""

    _lightning_base = "callbacks.Callback"

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        join(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        join(trainer, ends_epoch=True)


def is_in_a_batch(trainer: Any) -> bool:
    """If so, other workers may be waiting in ``join``, and another join would release them."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    return trainer.training and batches.completed < batches.ready


def join(trainer: Any, ends_epoch: bool = False) -> None:
    """Waits for the workers that have more batches, and takes over their weights and counts."""
    hvd.join()
    if trainer.state.fn != "fit":
        return
    loop = trainer.fit_loop.epoch_loop
    counters = (
        loop.automatic_optimization.optim_progress,
        loop.manual_optimization.optim_step_progress,
    )
    mine: Dict[str, Any] = {
        "ends_epoch": ends_epoch,
        "steps": (trainer.global_step, loop._batches_that_stepped),
        "counters": [each.state_dict() for each in counters],
    }
    everyone = hvd.allgather_object(mine, name="progress of the workers")
    ends = [each["ends_epoch"] for each in everyone]
    if any(ends) and not all(ends):
        raise RuntimeError(
            f"Rank {ends.index(True)} has ended its epoch, but rank {ends.index(False)} validates "
            "or waits for it elsewhere. Workers with different numbers of batches must validate "
            "equally often: after each epoch, with at least one batch each, and no max_steps."
        )
    furthest = max(everyone, key=lambda each: each["steps"])
    if furthest["steps"] != mine["steps"]:
        loop._batches_that_stepped = furthest["steps"][1]
        for counter, state in zip(counters, furthest["counters"]):
            counter.load_state_dict(state)
