"""The methods that optimizers get for sharded tables. Other variables pass through them."""

import contextlib
import functools
import inspect
from typing import Any, Dict, List, Sequence

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras.compat import Keras, files, keras_of_class, optimizers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.tables import gradients, parts
from hvd_tf._tensorflow.training import table_updates


def enable(keras: Keras) -> None:
    """Has plain optimizers make a table's slots as parts, for a restore before the wrapping."""
    hooks = {
        (next(x for x in base.__mro__ if name in vars(x)), name): hook
        for base in optimizers.all_elementwise_classes(keras)
        for name, hook in _slot_hooks(base).items()
        if hasattr(base, name)
    }
    for (owner, name), hook in hooks.items():
        setattr(owner, name, _through(hook, vars(owner)[name]))


def _slot_hooks(base: Any) -> Dict[str, Any]:
    if keras_of_class(base).is_3:
        return {"build": _build}
    if hasattr(base, "update_step"):
        return {"add_variable_from_reference": _add}
    return {
        "_restore_slot_variable": table_updates.restore_slot,
        "_create_or_restore_slot_variable": table_updates.restore_slot_later,
    }


def hand_over_slots(original: Any, copy: Any) -> None:
    """The copy's slots take the place of the original's, which only the root may have restored."""
    for old, new in zip(optimizers.variables_of(original), optimizers.variables_of(copy)):
        part = parts.of(old)
        if part:
            parts.replace_slot(part, new)


def members(base: Any, others: Dict[str, Any]) -> Dict[str, Any]:
    """``others`` are the members that the subclass has so far."""
    hooks = _slot_hooks(base)  # again, since the first table may be made after this subclass
    if keras_of_class(base).is_3:
        hooks.update(_backend_update_step=_update)
    elif hasattr(base, "update_step"):
        hooks.update(_internal_apply_gradients=_update_pairs)
    else:
        hooks.update(table_updates.HOOKS)
    usual = {name: others.get(name) or getattr(base, name, None) for name in hooks}
    return {name: _through(hook, usual[name]) for name, hook in hooks.items() if usual[name]}


def _through(hook: Any, method: Any) -> Any:
    @compat.entry_point
    def member(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(method.__get__(self), *args, **kwargs)

    vars(member)["__signature__"] = inspect.signature(method)  # the first Keras reads a rule's
    return member


def _to_apply(grad: Any, variable: Any) -> Any:
    part = parts.of(variable)
    return grad if part is None or grad is None else gradients.to_apply(grad, part)


def _update(method: Any, grads: Any, trainable_variables: Any, *args: Any, **kwargs: Any) -> Any:
    grads = list(map(_to_apply, grads, trainable_variables))
    return method(grads, trainable_variables, *args, **kwargs)


def _update_pairs(method: Any, grads_and_vars: Any) -> Any:
    return method([(_to_apply(grad, variable), variable) for grad, variable in grads_and_vars])


def _build(method: Any, *args: Any, **kwargs: Any) -> None:
    optimizer, has_tables = method.__self__, bool(parts.in_graph(None))
    with files.restoring_afterwards(optimizer) if has_tables else contextlib.nullcontext():
        method(*args, **kwargs)
        if hasattr(optimizer, "_hvd_tf_base"):  # a plain one is checked once it is wrapped
            for part in parts.among(optimizers.variables_to_update(optimizer, None))[:1]:
                _check_rule(optimizer, part)
        add_slots(optimizer)


def _check_rule(optimizer: Any, part: parts.Part) -> None:
    base = optimizer._hvd_tf_base
    table_updates.check_rule(base, optimizers.elementwise_classes(base), part)


def _add(method: Any, model_variable: Any, variable_name: str, *args: Any, **kwargs: Any) -> Any:
    part = parts.of(model_variable)
    if part is None:
        return method(model_variable, variable_name, *args, **kwargs)
    with parts.on_creation(functools.partial(parts.add_slot, part, variable_name)):
        return method(model_variable, variable_name, *args, **kwargs)


def add_slots(optimizer: Any) -> None:
    """For a Keras 3 optimizer, which need not be ours."""
    inner = optimizers.innermost(optimizer)
    for part in parts.among(optimizers.variables_to_update(inner, None)):
        table_updates.add_slots(part, optimizers.named_slots(inner, part.holder))


def check(optimizer: Any, sources: Sequence[Any], options: ReductionOptions) -> None:
    """Raises ValueError unless the optimizer can update the tables among these variables."""
    inner = optimizers.innermost(optimizer)
    tables: List[parts.Part] = parts.among(sources)
    for part in tables[:1]:
        _check_rule(inner, part)
        gradients.check_options(options, part)
        if getattr(inner, "gradient_accumulation_steps", None):
            raise ValueError(
                f"{part} cannot go with gradient_accumulation_steps, whose sums are dense. Pass "
                "backward_passes_per_step to DistributedOptimizer."
            )
    for part in tables:  # which the optimizer may have made before it was wrapped
        table_updates.add_slots(part, optimizers.named_slots(inner, part.holder))
