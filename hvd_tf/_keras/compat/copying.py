"""Copies an optimizer with everything that it holds.

Its config lacks its variables and such settings as ``exclude_from_weight_decay``. A plain deep copy
would also copy the model's variables, and fails in graph mode.
"""

import copy
from typing import Any, Dict, Iterable, List

from hvd_tf._keras.compat import Keras, keras_of, optimizers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1

Memo = Dict[int, Any]  # as in copy.deepcopy: what takes the place of the object with this id
_LEFT_BEHIND = "_hvd_tf_left_behind"
_WAITING = "_hvd_tf_waiting_weights"


def copy_optimizer(optimizer: Any) -> Any:
    """The copy has variables of its own. It shares the model's, and the user's own objects."""
    if not hasattr(optimizer, "apply_gradients"):
        return _copy_symbolic(optimizer)
    keras = keras_of(optimizer)
    parts = {id(each): each for each in _parts(optimizer) if each is not None}
    memo: Memo = {key: object.__new__(type(part)) for key, part in parts.items()}
    with tf.init_scope():
        memo.update((id(x), _copy_variable(keras, x)) for x in optimizers.variables_of(optimizer))
    for part in parts.values():
        if keras.is_3:
            memo[id(part._tracker)] = None  # or copying a list would track its variables again
        _share_the_rest(vars(part).values(), memo)
    for key, part in parts.items():
        memo[key].__dict__.update(copy.deepcopy(vars(part), memo))
        if keras.is_3:
            _copy_tracker(part, memo[key])
    return memo[id(optimizer)]


def _copy_symbolic(optimizer: Any) -> Any:
    """It has no slots until it builds its updates, so their values wait for ``restore_slots``."""
    plain = getattr(optimizer, "_hvd_tf_base", type(optimizer))
    result = plain.from_config(optimizer.get_config())
    vars(result)[_LEFT_BEHIND] = [*left_behind(optimizer), *optimizers.variables_of(optimizer)]
    values = vars(optimizer).get(_WAITING) or (optimizer.weights and optimizer.get_weights())
    if values:
        vars(result)[_WAITING] = values
        backend = keras_of(optimizer).backend
        for name, variable in vars(result).items():
            if compat.is_variable(variable):
                backend.set_value(variable, backend.get_value(vars(optimizer)[name]))
    return result


def left_behind(optimizer: Any) -> List[Any]:
    """The variables of its original. A symbolic optimizer makes some before it is ever used."""
    return vars(optimizer).get(_LEFT_BEHIND, []) if optimizers.is_symbolic(optimizer) else []


def restore_slots(optimizer: Any) -> None:
    """Follows ``get_updates``. For other variables than before, the slots start afresh."""
    values = vars(optimizer).pop(_WAITING, None)
    if values and [x.shape for x in values] == [
        tuple(x.shape.as_list()) for x in optimizer.weights
    ]:
        with tf.init_scope():
            optimizer.set_weights(values)


def _parts(optimizer: Any) -> Iterable[Any]:
    """The objects that make up an optimizer."""
    inner, keras = optimizers.innermost(optimizer), keras_of(optimizer)
    yield from (optimizer, inner, optimizers.loss_scale_state(optimizer))
    if optimizer is not inner and keras.version >= (2, 3) and not keras.is_3:
        yield inner._lookup_dependency("base_optimizer")  # restores old checkpoints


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


def _copy_variable(keras: Keras, variable: Any) -> Any:
    options = dict(trainable=False, dtype=variable.dtype)
    if hasattr(variable, "aggregation"):  # Keras 3.0's have none
        options["aggregation"] = variable.aggregation
    with tf.device(compat.backing(variable).device):
        if not isinstance(variable, tf.Variable):
            result = keras.backend.Variable(variable.numpy(), name=variable.name, **options)
            vars(result)["path" if "path" in vars(result) else "_path"] = variable.path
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
