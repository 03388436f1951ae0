"""``sharded=True`` for a v1 optimizer."""

import contextlib
import functools
from typing import Any, Iterable, Iterator, List, Optional, Sequence, Tuple

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, shares
from hvd_tf._tensorflow.training import sharding
from hvd_tf._tensorflow.training.exchange import Split
from hvd_tf._tensorflow.training.optimizer import DistributedOptimizer

_SLOT_MAKERS = ("_zeros_slot", "_get_or_make_slot", "_get_or_make_slot_with_initializer")
# On a whole gradient in a v1 graph: the tensor behind it, which may hold only this rank's share.
_UNDEMANDED = "_hvd_tf_undemanded"


class ShardedOptimizer(DistributedOptimizer):
    """The wrapped optimizer applies the gradients as always, but its dense rule gets shares."""

    def __init__(
        self, optimizer: Any, name: Optional[str], use_locking: bool, options: ReductionOptions
    ) -> None:
        super().__init__(optimizer, name, use_locking, options)
        is_scaler = type(optimizer) is v1.train.experimental.MixedPrecisionLossScaleOptimizer
        self._inner = optimizer._optimizer if is_scaler else optimizer
        sharding.check_elementwise(type(self._inner), sharding.V1_ELEMENTWISE)
        self._sharding = sharding.Sharding(self._exchange)
        self._is_minimizing = False

    @compat.entry_point
    def minimize(self, *args: Any, **kwargs: Any) -> Any:
        """The script never sees these gradients, so each rank needs only its share of them."""
        with sharding.replaced(self, {"_is_minimizing": True}):
            return super().minimize(*args, **kwargs)

    def _reduced(self, loss: Any, grads: List[Any], sources: List[Any], split: Any = None) -> Any:
        chosen = self._choose(grads, sources)
        # A loss scaler must see an overflow in any share. A function runs all of its collectives.
        is_lazy = keys.v1_graph() is not None and keys.v1_graph() is v1.get_default_graph()
        if self._inner is not self._optimizer or not (chosen and (self._is_minimizing or is_lazy)):
            return super()._reduced(loss, grads, sources)
        if self._is_minimizing:
            return super()._reduced(loss, grads, sources, Split(chosen))
        demand = shares.Demand()
        grads = super()._reduced(loss, grads, sources, Split(chosen, demand=demand))
        for i, whole in zip(chosen, demand.watched([grads[i] for i in chosen])):
            setattr(whole, _UNDEMANDED, (grads[i], sources[i], self._options.process_set))
            grads[i] = whole
        return grads

    def _choose(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[int]:
        for source in sources:
            slots = self._slots_of(source).values() if compat.is_variable(source) else ()
            if not all(hasattr(slot, "handle") for slot in slots):  # made for a whole update
                self._sharding.keep_whole(source)
        return sorted(self._sharding.choose(grads, sources))

    def _slots_of(self, weight: Any) -> Any:
        slots = {name: self._inner.get_slot(weight, name) for name in self._inner.get_slot_names()}
        return {name: slot for name, slot in slots.items() if slot is not None}

    @compat.entry_point
    def apply_gradients(
        self, grads_and_vars: Iterable[Tuple[Any, Any]], *args: Any, **kwargs: Any
    ) -> Any:
        """The wrapped optimizer's, with each update split between the ranks of a host."""
        pairs = list(grads_and_vars)
        grads, sources = [grad for grad, _ in pairs], [source for _, source in pairs]
        chosen = self._choose(grads, sources)
        fresh = list(chosen) if self._is_minimizing else []
        for i in chosen if self._inner is self._optimizer else ():
            share, source, process_set = getattr(grads[i], _UNDEMANDED, (None, None, None))
            if source is sources[i] and process_set is self._options.process_set:
                grads[i].graph.prevent_feeding(grads[i])  # the update would not see the value
                grads[i] = share
                fresh.append(i)
        with self._sharding.applying(grads, sources, None, fresh), self._intercepted():
            return super().apply_gradients(list(zip(grads, sources)), *args, **kwargs)

    @contextlib.contextmanager
    def _intercepted(self) -> Iterator[None]:
        hooks: Any = dict.fromkeys(["_apply_dense", "_resource_apply_dense"], self._update)
        hooks.update(dict.fromkeys(_SLOT_MAKERS, self._make_slot))
        bound = {x: functools.partial(hook, getattr(self._inner, x)) for x, hook in hooks.items()}
        with sharding.replaced(self._inner, bound):
            yield

    def _make_slot(self, method: Any, var: Any, *args: Any, **kwargs: Any) -> Any:
        """A script's assignment to a reference variable would write into the shared memory."""
        if hasattr(var, "handle") or not self._sharding.is_planned(var):
            return method(var, *args, **kwargs)
        with tf.variable_creator_scope(lambda make, **x: make(**{**x, "use_resource": True})):
            return method(var, *args, **kwargs)

    def _update(self, method: Any, grad: Any, var: Any) -> Any:
        if not self._sharding.is_planned(var):
            return method(grad, var)
        inner = self._inner
        apply = functools.partial(type(inner)._resource_apply_dense, inner)
        return self._sharding.update_by_get_slot(inner, grad, var, self._slots_of(var), apply)
