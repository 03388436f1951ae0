"""Copies an optimizer with everything that it holds.

Its config lacks its variables and such settings as ``exclude_from_weight_decay``. A plain deep copy
would also copy the model's variables, and fails in graph mode.
"""

import copy
from typing import Any, Dict, Iterable

from hvd_tf._keras.compat import IS_KERAS_3, keras, optimizers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1

Memo = Dict[int, Any]  # as in copy.deepcopy: what takes the place of the object with this id


def copy_optimizer(optimizer: Any) -> Any:
    """The copy has variables of its own. It shares the model's, and the user's own objects."""
    if not hasattr(optimizer, "apply_gradients"):  # from before TensorFlow 2, and lists no state
        return type(optimizer).from_config(optimizer.get_config())
    parts = {id(each): each for each in _parts(optimizer) if each is not None}
    memo: Memo = {key: object.__new__(type(part)) for key, part in parts.items()}
    with tf.init_scope():
        memo.update((id(each), _copy_variable(each)) for each in optimizers.variables_of(optimizer))
    for part in parts.values():
        if IS_KERAS_3:
            memo[id(part._tracker)] = None  # or copying a list would track its variables again
        _share_the_rest(vars(part).values(), memo)
    for key, part in parts.items():
        memo[key].__dict__.update(copy.deepcopy(vars(part), memo))
        if IS_KERAS_3:
            _copy_tracker(part, memo[key])
    return memo[id(optimizer)]


def _parts(optimizer: Any) -> Iterable[Any]:
    """The objects that make up an optimizer."""
    yield from (optimizer, optimizers.innermost(optimizer), optimizers.loss_scale_state(optimizer))
    if not IS_KERAS_3 and optimizer is not optimizers.innermost(optimizer):
        yield optimizer._lookup_dependency("base_optimizer")  # restores old checkpoints


def _share_the_rest(values: Iterable[Any], memo: Memo) -> None:
    for value in values:
        if isinstance(value, dict):
            _share_the_rest(value.values(), memo)
        elif isinstance(value, (list, tuple, set)):
            _share_the_rest(value, memo)
        elif type(value).__name__.endswith("TrackableReference"):  # what a checkpoint will hold
            _share_the_rest([value.ref], memo)
        else:
            memo.setdefault(id(value), value)


def _copy_variable(variable: Any) -> Any:
    options = dict(trainable=False, dtype=variable.dtype, aggregation=variable.aggregation)
    with tf.device(compat.backing(variable).device):
        if not isinstance(variable, tf.Variable):
            result = keras.Variable(variable.numpy(), name=variable.name, **options)
            result._path = variable.path
            return result
        name = variable.name.rpartition(":")[0]
        if tf.executing_eagerly():
            return tf.Variable(variable.numpy(), name=name, **options)
        result = v1.Variable(variable.initial_value, name=name, use_resource=True, **options)
    keras.backend.set_value(result, keras.backend.get_value(variable))
    return result


def _copy_tracker(original: Any, result: Any) -> None:
    """Keras 3's tracker adds each new variable of an optimizer to its ``_variables``."""
    is_variable, _ = original._tracker.config["variables"]
    tracker = type(original._tracker)({"variables": (is_variable, result._variables)})
    tracker.stored_ids["variables"].update(map(id, result._variables))
    vars(result)["_tracker"] = tracker
    for value in vars(result).values():
        if isinstance(value, (list, dict, set)) and hasattr(value, "tracker"):
            value.tracker = tracker  # type: ignore[union-attr]
