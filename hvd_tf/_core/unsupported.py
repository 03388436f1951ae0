"""The parts of Horovod that hvd_tf leaves out. Using one says so."""

from typing import Any, NoReturn


def message(feature: str) -> str:
    return f"hvd_tf does not support {feature}. See docs/migrating.md for what it leaves out."


def refuse_import(feature: str) -> NoReturn:
    raise ImportError(message(feature))


def run_elastic_on_spark(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(message("elastic training on Spark"))


class AggregationHelper:
    """Stands for the classes inside Horovod's optimizers that accumulate gradients."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            message("Horovod's aggregation helpers; use backward_passes_per_step")
        )
