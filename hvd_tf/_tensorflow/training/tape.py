"""Gradient tapes that reduce what they compute."""

import functools
from typing import Any, List, Tuple

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.training import reduced_gradients, variables
from hvd_tf._tensorflow.training.exchange import GradientExchange

Pairs = List[Tuple[Any, Any]]


@compat.entry_point
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = reductions.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A tape that shares this one's recording, and whose ``gradient`` reduces."""
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"Expected a tf.GradientTape, not {gradtape!r}.")
    tape = object.__new__(_subclass(gradtape.__class__))
    tape.__dict__ = gradtape.__dict__
    tape._exchange = GradientExchange(ReductionOptions.from_arguments(locals()))
    return tape


@compat.entry_point
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = reductions.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """``DistributedGradientTape``, with the weights of some Keras layers kept local."""
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    for weight in variables.of_layers(local_layers):
        tape.register_local_source(weight)
    return tape


@functools.lru_cache(maxsize=None)
def _subclass(base: Any) -> Any:
    if issubclass(base, _Reducing):
        return base
    return type(base.__name__, (_Reducing, base), {"__slots__": ["_exchange"]})


class _Reducing:
    _exchange: GradientExchange

    @compat.entry_point
    def register_local_source(self, source: Any) -> None:
        """Leaves this variable's gradient out of the exchange."""
        self._exchange.keep_local(source)

    @compat.entry_point
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **kwargs: Any,
    ) -> Any:
        flat = tf.nest.flatten(sources)
        grads = super().gradient(target, flat, output_gradients, **kwargs)  # type: ignore[misc]
        reduced = self._exchange.reduce(grads, flat, by_position=use_generic_names)
        reduced_gradients.issue(flat)
        return tf.nest.pack_sequence_as(sources, reduced)

    @compat.entry_point
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> Tuple[Pairs, Pairs]:
        """Two lists of ``(variable, gradient)``."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients, use_generic_names)))
        is_local = self._exchange.is_local
        return [p for p in pairs if is_local(p[0])], [p for p in pairs if not is_local(p[0])]
