"""The wrapper that makes a v1 optimizer data-parallel."""

from typing import Any, Dict, Iterable, List, Optional, Tuple

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set, require_global
from hvd_tf._tensorflow import accumulation, compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.exchange import GradientExchange


def DistributedOptimizer(
    optimizer: Any,
    name: Optional[str] = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = reductions.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a ``tf.compat.v1.train.Optimizer`` so that ``compute_gradients`` reduces.

    Clipping or loss scaling before ``apply_gradients`` therefore sees the reduced values.
    """
    if not isinstance(optimizer, v1.train.Optimizer):
        raise TypeError(f"Expected a tf.compat.v1.train.Optimizer, not {optimizer!r}.")
    require_global(process_set)
    passes = backward_passes_per_step
    if passes != int(passes) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be 1, 2, 3 and so on, not {passes!r}.")
    if passes > 1 and tf.executing_eagerly():
        raise ValueError(f"backward_passes_per_step={passes} needs graph mode.")
    exchange = GradientExchange(
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        scale_local_gradients,
    )
    name = name or f"Distributed{type(optimizer).__name__}"
    mean = average_aggregated_gradients
    return _DistributedOptimizer(optimizer, name, use_locking, exchange, int(passes), mean)


class _DistributedOptimizer(v1.train.Optimizer):  # type: ignore[name-defined]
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
                grads, is_last = accumulation.accumulate(
                    grads, sources, self._exchange, self._passes, self._mean
                )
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
            return self._optimizer.apply_gradients(pairs, global_step, name, **kwargs)

        def apply() -> Any:
            return tf.group(self._optimizer.apply_gradients(pairs, global_step, **kwargs))

        def skip() -> Any:
            # The sums grow only if the gradients are computed.
            with tf.control_dependencies([grad for grad, _ in pairs if grad is not None]):
                return (
                    tf.no_op() if global_step is None else tf.group(v1.assign_add(global_step, 1))
                )

        step = tf.group(compat.cond(is_last, apply, skip), name=name or self.get_name())
        v1.add_to_collection(v1.GraphKeys.TRAIN_OP, step)
        return step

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
