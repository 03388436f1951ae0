"""The wrapper that makes a v1 optimizer data-parallel."""

import functools
from typing import Any, Iterable, List, Optional, Tuple

from hvd_tf._core.training import adasum
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1, v1_optimizer
from hvd_tf._tensorflow.training import pass_tracking
from hvd_tf._tensorflow.training.accumulation import Accumulator, after
from hvd_tf._tensorflow.training.exchange import GradientExchange, Split


class DistributedOptimizer(v1_optimizer.Wrapper):
    """What ``hvd.DistributedOptimizer`` returns for a v1 optimizer."""

    def __init__(
        self, optimizer: Any, name: Optional[str], use_locking: bool, options: ReductionOptions
    ) -> None:
        self._exchange = GradientExchange(options, name)
        super().__init__(optimizer, use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._options = options
        self._unreduced = pass_tracking.UnreducedGradients(self._exchange)

    def __repr__(self) -> str:
        # Libraries such as tensorflow-recommenders-addons look for "horovod" in it.
        return f"<hvd_tf's horovod.tensorflow.DistributedOptimizer of {self._optimizer!r}>"

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable's gradient out of the exchange."""
        self._exchange.keep_local(var)

    @compat.entry_point
    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> List[Tuple[Any, Any]]:
        """The wrapped optimizer's, with the gradients reduced. Each call counts its own passes."""
        pairs = self._optimizer.compute_gradients(loss, *args, **kwargs)
        grads, sources = [grad for grad, _ in pairs], [source for _, source in pairs]
        with v1.name_scope(self.get_name()):
            return list(zip(self._reduced(loss, grads, sources), sources))

    def _reduced(
        self, loss: Any, grads: List[Any], sources: List[Any], split: Optional[Split] = None
    ) -> List[Any]:
        reduce = functools.partial(self._exchange.reduce, split=split)
        if self._options.passes == 1:
            return reduce(grads, sources)
        accumulator = Accumulator(self._options)
        grads = accumulator.add(grads, sources, reduce, compat.dynamic_loss_scale(loss))
        pass_tracking.record(accumulator, self, grads, sources)
        return grads

    @compat.entry_point
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Any, Any]],
        global_step: Any = None,
        name: Optional[str] = None,
        **kwargs: Any,
    ) -> Any:
        """The wrapped optimizer's. Accumulated gradients are applied on their last pass only."""
        pairs = list(grads_and_vars)
        is_last = pass_tracking.is_last_pass(self, pairs)
        if is_last is None:
            self._unreduced.check(pairs)
            return self._apply(pairs, global_step, name, **kwargs)

        def apply() -> Any:
            return tf.group(self._apply(pairs, global_step, **kwargs))

        def skip() -> Any:
            return tf.no_op() if global_step is None else tf.group(v1.assign_add(global_step, 1))

        step = tf.group(compat.cond(is_last, apply, skip), name=name or self.get_name())
        v1.add_to_collection(v1.GraphKeys.TRAIN_OP, step)
        return step

    def _apply(self, pairs: List[Tuple[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.apply_gradients(pairs, *args, **kwargs)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> List[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> List[Any]:
        return self._optimizer.variables()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)


class AdasumOptimizer(DistributedOptimizer):
    """Each rank takes its own step, and the ranks combine the changes of their weights."""

    def __init__(
        self, optimizer: Any, name: Optional[str], use_locking: bool, options: ReductionOptions
    ) -> None:
        super().__init__(optimizer, name, use_locking, options)
        self._merge, self._exchange = self._exchange, self._exchange.inactive()
        self._unreduced = pass_tracking.UnreducedGradients(self._exchange)

    def register_local_var(self, var: Any) -> None:
        self._merge.keep_local(var)

    def _apply(self, pairs: List[Tuple[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        shared = [var for grad, var in pairs if grad is not None and not self._merge.is_local(var)]
        with after([_values(grad) for grad, _ in pairs if grad is not None]):
            step, assignments = adasum.step(
                shared,
                local_step=functools.partial(super()._apply, pairs, *args, **kwargs),
                combine=lambda changes: self._merge.reduce(changes, shared),
                copy=lambda var: tf.raw_ops.DeepCopy(x=var.read_value()),
                assign=lambda var, value: var.assign(value),
                after=after,
            )
        return None if tf.executing_eagerly() else tf.group(step, assignments)


def _values(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad
