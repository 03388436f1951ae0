"""Callbacks that fire on the workers, and report in the trial's own process."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Optional

from hvd_tf._lightning import compat
from hvd_tf._ray import worker

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = object  # see compat.OfEitherPackage


def _tune() -> Any:
    try:
        from ray import tune
    except ImportError as error:
        raise RuntimeError("This needs Ray Tune: `pip install 'ray[tune]'`.") from error
    return tune


def in_trial() -> bool:
    utilities = sys.modules.get("ray.tune.trainable.trainable_fn_utils")
    return utilities is not None and utilities._in_tune_session()


def report(metrics: Dict[str, Any], files: Dict[str, bytes]) -> None:
    tune = _tune()
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(contents)
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder) if files else None)


class TuneReportCallback(compat.OfEitherPackage, Callback):
    """Reports rank 0's metrics to Ray Tune.

    Args:
        metrics: What to report: all by default, one name, a list, or ``{tune_name:
            lightning_name}``.
        on: A hook's name without ``on_``, or a list of them.

    Raises:
        ValueError: Lightning has no such hook, or the hook fires outside a Tune trial.
        KeyError: A metric had not been logged when the hook fired.
        RuntimeError: Ray Tune is not installed.

    Example:
        >>> Trainer(callbacks=[TuneReportCallback({"loss": "val_loss"})])
    """

    _lightning_base = "callbacks.Callback"

    def __init__(self, metrics: Any = None, on: Any = "validation_end") -> None:
        _tune()
        self._metrics = [metrics] if isinstance(metrics, str) else metrics
        for hook in [on] if isinstance(on, str) else on:
            if not hasattr(self, f"on_{hook}"):
                raise ValueError(f"Lightning has no hook on_{hook}. Try on='validation_end'.")
            setattr(self, f"on_{hook}", self._fire)

    def _fire(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.sanity_checking:
            return
        is_worker = getattr(trainer.strategy, "_is_worker", False)
        if not (trainer.strategy._is_in_trial if is_worker else in_trial()):
            raise ValueError(f"{type(self).__name__} works only inside a Tune trial.")
        logged, files = trainer.callback_metrics, self._files(trainer)  # both may be collectives
        if not trainer.is_global_zero:
            return
        names = list(logged) if self._metrics is None else self._metrics
        names = names if isinstance(names, dict) else {name: name for name in names}
        for name in names.values():
            if name not in logged:
                raise KeyError(f"{name!r} was not logged. These were: {sorted(logged)}.")
        metrics = {tune_name: logged[name].item() for tune_name, name in names.items()}
        if is_worker:
            worker.tell_driver((metrics, files))
        else:
            report(metrics, files)

    def _files(self, trainer: Any) -> Dict[str, bytes]:
        return {}


class TuneReportCheckpointCallback(TuneReportCallback):
    """Reports rank 0's metrics to Ray Tune, each time with a full Lightning checkpoint.

    Args:
        metrics: What to report: all by default, one name, a list, or ``{tune_name:
            lightning_name}``.
        filename: The checkpoint's name in the report's folder.
        on: A hook's name without ``on_``, or a list of them.

    Raises:
        ValueError: Lightning has no such hook, or the hook fires outside a Tune trial.
        KeyError: A metric had not been logged when the hook fired.
        RuntimeError: Ray Tune is not installed.

    Example:
        >>> Trainer(callbacks=[TuneReportCheckpointCallback("val_loss")])
    """

    def __init__(
        self, metrics: Any = None, filename: str = "checkpoint", on: Any = "validation_end"
    ) -> None:
        super().__init__(metrics, on)
        self._filename = filename

    def _files(self, trainer: Any) -> Dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint")
            trainer.save_checkpoint(path, weights_only=False)
            return {self._filename: path.read_bytes()} if trainer.is_global_zero else {}


def get_tune_resources(
    num_workers: int = 1,
    num_cpus_per_worker: float = 1,
    use_gpu: bool = False,
    cpus_per_worker: Optional[float] = None,
) -> Any:
    """What one trial needs: a CPU for its own process, and a bundle for each worker.

    Args:
        num_workers: The trial's number of workers.
        num_cpus_per_worker: The CPUs of each.
        use_gpu: Whether each needs a GPU.
        cpus_per_worker: The deprecated form of ``num_cpus_per_worker``.

    Raises:
        RuntimeError: Ray Tune is not installed.

    Example:
        >>> tune.with_resources(train, get_tune_resources(num_workers=2))
    """
    if cpus_per_worker is not None:
        warnings.warn(
            "cpus_per_worker is now num_cpus_per_worker.", PendingDeprecationWarning, stacklevel=2
        )
        num_cpus_per_worker = cpus_per_worker
    bundle = {"CPU": num_cpus_per_worker, "GPU": int(use_gpu)}
    return _tune().PlacementGroupFactory([{"CPU": 1}, *[bundle] * num_workers], strategy="PACK")
