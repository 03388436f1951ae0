"""The parts of Horovod that hvd_tf leaves out. Using one says so."""

import types
from typing import Any, NoReturn


def message(feature: str) -> str:
    return f"hvd_tf does not support {feature}. See docs/migrating.md for what it leaves out."


def refuse_import(feature: str) -> NoReturn:
    raise ImportError(message(feature))


class Elastic:
    """Stands for every elastic class and function, so that only a call fails, not an import.

    Raises:
        NotImplementedError: Always.

    Example:
        >>> hvd.elastic.run(train)  # raises
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(message("elastic training"))


class AggregationHelper:
    """Stands for the classes inside Horovod's optimizers that accumulate gradients."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            message("Horovod's aggregation helpers; use backward_passes_per_step")
        )


def elastic_name(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return Elastic


elastic = types.ModuleType("elastic")
elastic.__getattr__ = elastic_name  # type: ignore[method-assign]
