"""Gradient tapes that reduce what they compute."""

import functools
from typing import Any, List, Optional, Tuple

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training import replica_set, variables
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
    name: Optional[str] = None,
) -> Any:
    """A tape that shares this one's recording, and whose ``gradient`` reduces over all ranks.

    Args:
        gradtape: A ``tf.GradientTape``, before, during or after its recording.
        device_dense: The device that reduces dense gradients. By default TensorFlow chooses.
        device_sparse: The same for sparse gradients.
        compression: ``hvd.Compression.fp16`` halves the bytes that travel.
        sparse_as_dense: Whether to make ``tf.IndexedSlices`` dense, instead of gathering rows.
        op: How the ranks' gradients are combined.
        gradient_predivide_factor: Divides gradients before the sum, and multiplies them after.
        num_groups: The deprecated name for a number of ``groups``.
        groups: A number of groups, or lists of variables, whose gradients travel together.
        process_set: The ranks that take part.
        scale_local_gradients: Whether local sources' gradients are divided by the number of ranks.
        name: Keeps these gradients apart from those of a model that another thread trains.

    Raises:
        TypeError: ``gradtape`` is not a tape.
        ValueError: An option is invalid, or a predivide factor comes without ``op=Average``.

    Example:
        >>> with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        ...     loss = compute_loss()
        >>> grads = tape.gradient(loss, model.trainable_variables)
    """
    return _wrap(gradtape, ReductionOptions.from_arguments(locals()), name)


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
    name: Optional[str] = None,
) -> Any:
    """``DistributedGradientTape``, which leaves the gradients of some Keras layers unreduced.

    Args:
        local_layers: A layer or several, of which each rank trains its own copy. The other
            arguments are those of ``DistributedGradientTape``.

    Raises:
        ValueError: ``local_layers`` holds something that is not a layer, or an option is invalid.

    Example:
        >>> tape = hvd.PartialDistributedGradientTape(tape, local_layers=[embedding])
    """
    tape = _wrap(gradtape, ReductionOptions.from_arguments(locals()), name)
    for weight in variables.of_layers(local_layers):
        tape.register_local_source(weight)
    return tape


def _wrap(gradtape: Any, options: ReductionOptions, name: Optional[str]) -> Any:
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"Expected a tf.GradientTape, not {gradtape!r}.")
    if options.low_rank:
        raise options.low_rank.refusal()
    tape = object.__new__(_subclass(gradtape.__class__))
    tape.__dict__ = gradtape.__dict__  # shared, so that either tape can start or stop recording
    tape._exchange = GradientExchange(options, name)
    return tape


@functools.lru_cache(maxsize=None)
def _subclass(base: Any) -> Any:
    if issubclass(base, _Reducing):
        return base
    return type(base.__name__, (_Reducing, base), {"__slots__": ["_exchange"]})


def _lacks_optimizer() -> bool:
    """An eager program's are known from when they are made."""
    return keys.v1_graph() is None and not replica_set.in_graph(None)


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
        """As ``tf.GradientTape.gradient``, but reduced over the ranks.

        With ``use_generic_names``, the ranks' sources are paired by position instead of by name.
        """
        flat = tf.nest.flatten(sources)
        grads = super().gradient(target, flat, output_gradients, **kwargs)  # type: ignore[misc]
        for part in parts.among(flat)[:1] if _lacks_optimizer() else []:
            raise ValueError(
                f"Only a DistributedOptimizer can apply the gradient of {part}. Wrap the optimizer "
                "before the first step. It will not reduce this tape's gradients again."
            )
        names = keys.of_positions(len(flat)) if use_generic_names else None
        reduced = self._exchange.reduce(grads, flat, names)
        for grad, source in zip(reduced, flat):
            if grad is not None:
                reduced_gradients.hand_out(grad, self._exchange.set_of(source), source)
        return tf.nest.pack_sequence_as(sources, reduced)

    @compat.entry_point
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> Tuple[Pairs, Pairs]:
        """As ``gradient``, in two lists of ``(variable, gradient)``: the local, and the reduced."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients, use_generic_names)))
        is_local = self._exchange.is_local
        return [p for p in pairs if is_local(p[0])], [p for p in pairs if not is_local(p[0])]
