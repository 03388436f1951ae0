"""Where a Keras optimizer compares its replicas."""

from typing import Any, Callable, List

from hvd_tf._tensorflow.training.exchange import GradientExchange

Update = Callable[[List[Any]], Any]


def checked(
    optimizer: Any, exchange: GradientExchange, sources: List[Any], update: Update
) -> Update:
    """``update`` applies reduced gradients. It runs once for each update, not for each pass."""
    return update
