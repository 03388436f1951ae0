"""The functions that give a data-parallel Keras optimizer. Horovod fixes their signatures."""

from typing import Any, Optional

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import compat, distributed
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.training import variables
from hvd_tf._tensorflow.training.exchange import GradientExchange


def DistributedOptimizer(
    optimizer: Any,
    name: Optional[str] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = reductions.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A new optimizer of the same class and config, which reduces gradients before clipping."""
    if not compat.is_optimizer(optimizer):
        raise TypeError(f"Expected a Keras optimizer, not {optimizer!r}.")
    if op not in (reductions.Average, reductions.Sum):
        raise ValueError(
            f"A Keras optimizer takes Average or Sum, not {reductions.NAMES.get(op, op)}."
        )
    options = ReductionOptions.from_arguments(locals(), drops_unused_factor=True)
    exchange = GradientExchange(options, name)
    name = name or f"Distributed{type(optimizer).__name__}"
    result = type(optimizer).from_config(optimizer.get_config())
    state = distributed.State(exchange, name)
    distributed.distribute(result, state)
    vars(result)["_name"] = name
    return result


def PartialDistributedOptimizer(
    optimizer: Any,
    name: Optional[str] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = reductions.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: Any = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """``DistributedOptimizer``, with the weights of some layers kept local."""
    options = dict(locals())
    weights = variables.of_layers(options.pop("local_layers"))
    result = DistributedOptimizer(**options)
    for weight in weights:
        result.register_local_var(weight)
    return result


def standalone_optimizer(
    optimizer: Any,
    name: Optional[str] = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = reductions.Average,
    num_groups: int = 0,
    groups: Any = None,
) -> Any:
    """``horovod.keras.DistributedOptimizer``, whose arguments come in another order."""
    return DistributedOptimizer(**locals())


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Keras' ``load_model``, with the optimizer made data-parallel and its state kept.

    Any kind of optimizer is, so ``legacy_opts`` changes nothing. Nothing is broadcast.
    """
    classes = {each.__name__: each for each in custom_optimizers or []}
    model = compat.keras.models.load_model(filepath, {**classes, **(custom_objects or {})})
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None:
        name = f"Distributed{type(optimizer).__name__}"
        state = distributed.State(GradientExchange(ReductionOptions(compression=compression)), name)
        distributed.distribute(optimizer, state)
        model.train_function = None  # loading may have built one that does not reduce
        if compat.IS_KERAS_3 and state.may_communicate():
            model.jit_compile = False
    return model
