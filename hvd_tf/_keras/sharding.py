"""``sharded=True`` for Keras: the methods that an optimizer's subclass gets for it.

Keras applies gradients as always, with its clipping, weight decay, averages and constraints. Only
the rule for one dense gradient is given shares.
"""

import functools
from typing import Any, Dict, List

from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.training import sharding


def members(base: Any) -> Dict[str, Any]:
    """Raises ValueError unless the class updates each element on its own."""
    sharding.check_elementwise(base, optimizers.elementwise_classes(base))
    found = {x: _stepping(getattr(base, x)) for x in optimizers.stepping_methods(base)}
    if not hasattr(base, "update_step"):
        return {**found, "_resource_apply_dense": _apply_dense}
    if hasattr(base, "_update_step_xla"):  # Keras 2 compiles each variable's update on a GPU
        found["_update_step_xla"] = _update_step_xla
    return {**found, "update_step": _update_step}


def _stepping(method: Any) -> Any:
    """The script never sees these gradients, so they can wait to be reduced until they are used."""

    @compat.entry_point
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_deferred = optimizers.is_content_with_shares(self)
        with sharding.replaced(self._hvd_tf_reducer, {"defers_reducing": is_deferred}):
            return method(self, *args, **kwargs)

    return step


@compat.entry_point
def _apply_dense(self: Any, grad: Any, var: Any, apply_state: Any = None) -> Any:
    owner = self._hvd_tf_reducer.sharding
    apply = functools.partial(
        self._hvd_tf_base._resource_apply_dense, self, apply_state=apply_state
    )
    if not owner.is_planned(var):
        return apply(grad, var)
    return owner.update_by_get_slot(self, grad, var, optimizers.named_slots(self, var), apply)


@compat.entry_point
def _update_step(self: Any, gradient: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    owner, method = self._hvd_tf_reducer.sharding, self._hvd_tf_base.update_step
    if not owner.is_planned(variable):
        return method(self, gradient, variable, *args, **kwargs)
    slots = optimizers.slots_of_rule(self, variable)

    def rule(grad_share: Any, share: Any, slot_shares: List[Any]) -> None:
        stand_ins = optimizers.with_only(self, variable, share, dict(zip(slots, slot_shares)))
        with sharding.replaced(self, stand_ins):
            method(self, grad_share, share, *args, **kwargs)

    return owner.update(gradient, variable, list(slots.values()), rule)


@compat.entry_point
def _update_step_xla(self: Any, gradient: Any, variable: Any, key: Any) -> Any:
    if self._hvd_tf_reducer.sharding.is_planned(variable):
        return self._update_step(gradient, variable)
    return self._hvd_tf_base._update_step_xla(self, gradient, variable, key)
