"""The classes of ``ray_lightning``, whose scripts hand them to a ``Trainer`` of 2021."""

import functools
from typing import Any

from hvd_tf._lightning import compat, strategy

_RENAMED_SWITCHES = {
    "checkpoint_callback": "enable_checkpointing",
    "progress_bar_refresh_rate": "enable_progress_bar",
}


class _AdaptsTrainer(compat.OfEitherPackage):
    def _on_creation(self) -> None:
        # Not at import: a script may import Lightning later, and a Tune trial imports neither.
        for package in compat.imported_packages():
            _adapt_trainer(package)


class HorovodRayPlugin(_AdaptsTrainer, strategy.HorovodRayPlugin):
    pass


class HorovodRayStrategy(_AdaptsTrainer, strategy.HorovodRayStrategy):
    pass


@functools.lru_cache(maxsize=None)
def _adapt_trainer(package: str) -> None:
    """Makes the constructor take our strategy among its plugins. Other trainers don't change."""
    trainer_class = compat.find(package, "trainer.Trainer")
    construct = trainer_class.__init__

    @functools.wraps(construct)
    def adapted(trainer: Any, *args: Any, **options: Any) -> None:
        plugins = _as_list(options.get("plugins"))
        ours = [x for x in [*plugins, options.get("strategy")] if isinstance(x, _AdaptsTrainer)]
        if not ours:
            return construct(trainer, *args, **options)
        chosen: Any = ours[0]
        if options.get("strategy", chosen) not in (chosen, "auto", None) or len(set(ours)) > 1:
            raise ValueError(
                f"A Trainer takes one strategy, but got plugins={plugins} and "
                f"strategy={options.get('strategy')!r}."
            )
        # With both packages imported, only the trainer shows which one the script uses.
        for each in [chosen, *_as_list(options.get("callbacks"))]:
            if isinstance(each, compat.OfEitherPackage):
                each._move_to(package)
        options.update(strategy=chosen, plugins=[x for x in plugins if x is not chosen] or None)
        options.pop("gpus", None)  # the workers' GPUs follow from use_gpu
        for old, new in _RENAMED_SWITCHES.items():
            if options.get(old) is not None:
                options.setdefault(new, bool(options[old]))
            options.pop(old, None)
        construct(trainer, *args, **options)

    trainer_class.__init__ = adapted


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, (list, tuple)) else [value] * (value is not None)
