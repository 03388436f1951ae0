"""Has an optimizer update sharded tables, and makes their slots parts too."""

import contextlib
import functools
from typing import Any, Collection, Dict, Iterator, Sequence

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow.compat import tf, v1_optimizer
from hvd_tf._tensorflow.tables import gradients, parts
from hvd_tf._tensorflow.tables.parts import Part
from hvd_tf._tensorflow.training import sharding

# Those of tf.contrib.opt that have a rule of their own, and update each element from its own state.
_CONTRIB = {"AdaMaxOptimizer", "AdamWOptimizer", "MomentumWOptimizer", "NadamOptimizer"}


def check_rule(optimizer_class: type, known: Collection[type], part: Part) -> None:
    if not sharding.is_elementwise(optimizer_class, known):
        raise ValueError(
            f"{optimizer_class.__name__} cannot update {part}, since it may need the whole table, "
            f"as for a norm. Give the table an optimizer of its own, one of "
            f"{', '.join(sorted({each.__name__ for each in known}))}."
        )


def add_slots(part: Part, slots: Dict[str, Any]) -> None:
    for kind, slot in slots.items():
        parts.add_slot(part, kind, slot)


def apply_sparse(method: Any, grad: Any, var: Any, indices: Any, **kwargs: Any) -> Any:
    """In place of ``_resource_apply_sparse_duplicate_indices``, which the first Keras has too."""
    part = parts.of(var)
    if part:
        rows = gradients.to_apply(tf.IndexedSlices(grad, indices), part)
        grad, indices = rows.values, rows.indices
    return method(grad, var, indices, **kwargs)


def apply_dense(method: Any, grad: Any, var: Any, **kwargs: Any) -> Any:
    part = parts.of(var)
    return method(gradients.to_apply(grad, part) if part else grad, var, **kwargs)


def restore_slot(method: Any, slot_name: str, variable: Any, slot_variable: Any) -> Any:
    """In place of ``_restore_slot_variable``, which follows the making of each slot."""
    part = parts.of(variable)
    if part:
        parts.add_slot(part, slot_name, slot_variable)
    return method(slot_name=slot_name, variable=variable, slot_variable=slot_variable)


def restore_slot_later(
    method: Any, slot_variable_position: Any, slot_name: str, variable: Any, **kwargs: Any
) -> Any:
    """In place of ``_create_or_restore_slot_variable``, which would make a slot of the whole shape.

    Under a creator of variables it waits for the optimizer to make the slot.
    """
    with parts.on_creation(lambda _: None) if parts.of(variable) else contextlib.nullcontext():
        kwargs.update(slot_name=slot_name, variable=variable)
        return method(slot_variable_position=slot_variable_position, **kwargs)


HOOKS: Dict[str, Any] = {
    "_resource_apply_sparse_duplicate_indices": apply_sparse,
    "_resource_apply_dense": apply_dense,
    "_restore_slot_variable": restore_slot,
}


@contextlib.contextmanager
def applying(optimizer: Any, sources: Sequence[Any], options: ReductionOptions) -> Iterator[None]:
    """For the ``apply_gradients`` of a v1 optimizer."""
    inner, tables = v1_optimizer.without_scaler(optimizer), parts.among(sources)
    if not tables:
        yield
        return
    of_contrib = [x for x in type(inner).__mro__ if x.__module__.startswith("tensorflow.contrib.")]
    known = [*sharding.V1_ELEMENTWISE, *(x for x in of_contrib if x.__name__ in _CONTRIB)]
    check_rule(type(inner), known, tables[0])
    gradients.check_options(options, tables[0])
    for part in tables:  # those of an earlier step without us, or of a restore
        add_slots(part, v1_optimizer.slots_of(inner, part.variable))
    hooks = {name: functools.partial(hook, getattr(inner, name)) for name, hook in HOOKS.items()}
    with sharding.replaced(inner, hooks):
        yield
