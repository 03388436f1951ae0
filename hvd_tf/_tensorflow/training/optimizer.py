"""The wrapper that makes a v1 optimizer data-parallel."""

import warnings
from typing import Any, Dict, Iterable, List, Optional, Tuple

from hvd_tf._core import job
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import call_site, dependencies, reducer
from hvd_tf._tensorflow.training.accumulation import Accumulator
from hvd_tf._tensorflow.training.exchange import GradientExchange


class DistributedOptimizer(v1.train.Optimizer):  # type: ignore[name-defined]
    def __init__(
        self,
        optimizer: Any,
        name: str,
        use_locking: bool,
        exchange: GradientExchange,
        passes: int,
        mean: bool,
    ) -> None:
        super().__init__(use_locking=use_locking, name=name)
        self._optimizer = optimizer
        self._exchange = exchange
        self._passes = passes
        self._mean = mean
        self._is_last_pass: Dict[int, Any] = {}  # by the id of a variable
        self._has_warned = False

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable's gradient out of the exchange."""
        self._exchange.keep_local(var)

    @compat.entry_point
    def compute_gradients(self, *args: Any, **kwargs: Any) -> List[Tuple[Any, Any]]:
        pairs = self._optimizer.compute_gradients(*args, **kwargs)
        grads, sources = [grad for grad, _ in pairs], [source for _, source in pairs]
        with v1.name_scope(self.get_name()):
            if self._passes == 1:
                grads = self._exchange.reduce(grads, sources)
            else:
                accumulator = Accumulator(self._exchange, self._passes, self._mean)
                grads, is_last = accumulator.add(grads, sources, self._exchange.reduce)
                self._is_last_pass.update(
                    (id(source), is_last)
                    for grad, source in zip(grads, sources)
                    if grad is not None
                )
        return list(zip(grads, sources))

    @compat.entry_point
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Any, Any]],
        global_step: Any = None,
        name: Optional[str] = None,
        **kwargs: Any,
    ) -> Any:
        pairs = list(grads_and_vars)
        flags = [self._is_last_pass.get(id(source)) for grad, source in pairs if grad is not None]
        is_last = next((flag for flag in flags if flag is not None), None)
        if is_last is None:
            self._warn_if_unreduced(pairs)
            return self._apply(pairs, global_step, name, **kwargs)

        def apply() -> Any:
            return tf.group(self._apply(pairs, global_step, **kwargs))

        def skip() -> Any:
            # The sums grow only if the gradients are computed.
            with tf.control_dependencies([grad for grad, _ in pairs if grad is not None]):
                return (
                    tf.no_op() if global_step is None else tf.group(v1.assign_add(global_step, 1))
                )

        step = tf.group(compat.cond(is_last, apply, skip), name=name or self.get_name())
        v1.add_to_collection(v1.GraphKeys.TRAIN_OP, step)
        return step

    def _warn_if_unreduced(self, pairs: List[Tuple[Any, Any]]) -> None:
        exchange = self._exchange
        grads = [_values(g) for g, var in pairs if g is not None and not exchange.is_local(var)]
        if self._has_warned or not (grads and job.is_initialized() and exchange.has_peers()):
            return
        # Only a v1 graph shows the whole way that a gradient has come.
        if tf.executing_eagerly() or compat.function_name(v1.get_default_graph()):
            self._has_warned = not reducer.has_been_used
        else:
            self._has_warned = dependencies.are_unreduced(list(map(tf.convert_to_tensor, grads)))
        if self._has_warned:
            warnings.warn(
                f"The gradients given to apply_gradients at {call_site.here()} were never reduced, "
                "so each rank trains a model of its own. Get them from this optimizer's "
                "compute_gradients, not from tf.gradients or a plain tape.",
                stacklevel=2,
            )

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
        self, optimizer: Any, name: str, use_locking: bool, exchange: GradientExchange, passes: int
    ) -> None:
        super().__init__(optimizer, name, use_locking, exchange.inactive(), passes, mean=False)
        self._merge = exchange

    def register_local_var(self, var: Any) -> None:
        self._merge.keep_local(var)

    def _apply(self, pairs: List[Tuple[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        shared = [var for grad, var in pairs if grad is not None and not self._merge.is_local(var)]
        with tf.control_dependencies([_values(grad) for grad, _ in pairs if grad is not None]):
            before = [tf.raw_ops.DeepCopy(x=var.read_value()) for var in shared]
        with tf.control_dependencies(before):
            step = super()._apply(pairs, *args, **kwargs)
        with tf.control_dependencies([] if tf.executing_eagerly() else [step]):
            changes = [var.read_value() - start for var, start in zip(shared, before)]
            merged = self._merge.reduce(changes, shared)
            return tf.group([var.assign(x + dx) for var, x, dx in zip(shared, before, merged)])


def _values(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad
