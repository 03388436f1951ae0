"""The private parts of a ``tf.compat.v1.train.Optimizer``."""

import inspect
import traceback
from typing import Any, Dict, List, Sequence

from hvd_tf._tensorflow.compat import v1


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self._optimizer, name))


class Wrapper(v1.train.Optimizer):  # type: ignore[name-defined]
    """To ``tf.train.Checkpoint``, it is the optimizer that it wraps."""

    def __init__(self, optimizer: Any, use_locking: bool, name: str) -> None:
        super().__init__(use_locking, name)
        self._optimizer = optimizer
        optimizer._maybe_initialize_trackable()

    _checkpoint_dependencies = _forwarded("_checkpoint_dependencies")  # TensorFlow 1.15's children
    _trackable_children = _forwarded("_trackable_children")
    _lookup_dependency = _forwarded("_lookup_dependency")
    _deferred_dependencies = _forwarded("_deferred_dependencies")
    _name_based_restores = _forwarded("_name_based_restores")


def is_scaler(optimizer: Any) -> bool:
    return isinstance(optimizer, v1.train.experimental.MixedPrecisionLossScaleOptimizer)


def without_scaler(optimizer: Any) -> Any:
    return optimizer._optimizer if is_scaler(optimizer) else optimizer


def slots_of(optimizer: Any, variable: Any) -> Dict[str, Any]:
    inner = without_scaler(optimizer)
    slots = {name: inner.get_slot(variable, name) for name in inner.get_slot_names()}
    return {name: slot for name, slot in slots.items() if slot is not None}


def non_slot_variables(optimizer: Any, graph: Any) -> Dict[str, Any]:
    """Such as Adam's powers and a loss scale. ``graph`` is None for eager ones."""
    inner = without_scaler(optimizer)
    found = {name: x for (name, home), x in inner._non_slot_dict.items() if home is graph}
    return found if inner is optimizer else {**found, **scale_variables(optimizer, graph)}


def scale_variables(scaler: Any, graph: Any) -> Dict[str, Any]:
    key = graph and graph._graph_key
    return {name: x for (name, home), x in scaler._loss_scale._weights.items() if home == key}


def calling_scalers() -> List[Any]:
    """The loss scalers whose ``compute_gradients`` is under way. They tell no optimizer of it."""
    method = v1.train.experimental.MixedPrecisionLossScaleOptimizer.compute_gradients
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is method.__code__]


def outer_scale() -> Any:
    """The factor that such a scaler has put on the loss, or None."""
    return next((scaler._loss_scale() for scaler in calling_scalers()), None)


def create_slots(optimizer: Any, variables: Sequence[Any]) -> None:
    without_scaler(optimizer)._create_slots(variables)
