"""The functions that give a data-parallel Keras optimizer. Horovod fixes their signatures."""

from typing import Any, Optional

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.training import combinations, local_steps
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import compat, replica_check, subclassing, symbolic, table_updates
from hvd_tf._keras.batch_norm import SyncBatchNormalization
from hvd_tf._keras.compat import copying, models, optimizers
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.training import variables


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
    sharded: bool = False,
    check_replicas: bool = True,
    sync_every: int = 1,
) -> Any:
    """A copy of a Keras optimizer that reduces gradients over all ranks before it uses them.

    The copy has the class, the settings and the state of ``optimizer``, which stays as it is.

    Args:
        optimizer: Any Keras optimizer, or a ``LossScaleOptimizer`` around one.
        name: Keeps these gradients apart from those of a model that another thread trains.
        device_dense: The device that reduces dense gradients. By default TensorFlow chooses.
        device_sparse: The same for sparse gradients.
        compression: ``hvd.Compression.fp16`` halves the bytes that travel, and ``low_rank(rank)``
            sends far fewer.
        sparse_as_dense: Whether to make ``tf.IndexedSlices`` dense, instead of gathering rows.
        gradient_predivide_factor: Divides gradients before the sum, and multiplies them after.
            With ``op=Sum`` it has no effect, and causes a warning.
        op: ``Average`` or ``Sum``.
        backward_passes_per_step: How many steps' gradients are summed for one update.
        average_aggregated_gradients: Whether that sum is divided by the number of passes.
        num_groups: The deprecated name for a number of ``groups``.
        groups: A number of groups, or lists of variables, whose gradients travel together.
        process_set: The ranks that take part.
        scale_local_gradients: Whether the gradients of variables given to ``register_local_var``
            are divided by the number of ranks.
        sharded: Each rank of a host updates only its share of the weights, and the host keeps one
            copy of the optimizer's state. Saved models stay ordinary.
        check_replicas: Compares the ranks' variables after the 8th update and then rarely. Those
            that differ get the root's values, with a warning.
        sync_every: Each rank takes so many updates alone, and then the ranks average their weights.
            End a training loop of your own with ``hvd.join()``. See docs/slow-links.md.

    Raises:
        TypeError: ``optimizer`` is not a Keras optimizer.
        ValueError: An option is invalid, or ``sharded`` is set for an optimizer that may need
            whole variables. The standalone Keras' optimizers cannot accumulate, shard or take
            ``sync_every``.
        RuntimeError: Keras runs on another back end than TensorFlow.

    Example:
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    """
    if not optimizers.is_optimizer(optimizer):
        raise TypeError(f"Expected a Keras optimizer, not {optimizer!r}.")
    if not isinstance(name, (str, type(None))):
        raise TypeError(f"name must be a string, not {name!r}.")
    options = ReductionOptions.from_arguments(locals(), drops_unused_factor=True)
    if not options.features <= set(combinations.features_of(combinations.KERAS)):
        raise ValueError(f"A Keras optimizer takes Average or Sum, not {reductions.NAMES[op]}.")
    local_steps.check_rule(type(optimizers.innermost(optimizer)), sync_every)
    compat.keras_of(optimizer).check_backend()
    if optimizers.is_symbolic(optimizer):
        symbolic.check(optimizer, options)
    result = copying.copy_optimizer(optimizer)
    table_updates.hand_over_slots(optimizer, result)
    optimizers.rename(result, name)
    _distribute(result, options, name)
    return result


def _distribute(optimizer: Any, options: ReductionOptions, name: Optional[str]) -> None:
    reducer = subclassing.distribute(optimizer, options, name or optimizers.given_name(optimizer))
    if tf.executing_eagerly():  # a join must find it even if it never takes a step
        replica_check.replicas_of(optimizer, reducer.exchange)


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
    sharded: bool = False,
    check_replicas: bool = True,
    sync_every: int = 1,
) -> Any:
    """``DistributedOptimizer``, which leaves the gradients of some layers unreduced.

    Args:
        local_layers: A built layer or several, of which each rank trains its own copy. The other
            arguments are those of ``DistributedOptimizer``.

    Raises:
        ValueError: ``local_layers`` holds something that is not a layer, or an option is invalid.

    Example:
        >>> optimizer = hvd.PartialDistributedOptimizer(optimizer, local_layers=[embedding])
    """
    options = dict(locals())
    weights = variables.of_layers(options.pop("local_layers"))
    result = DistributedOptimizer(**options)
    for weight in weights:
        result.register_local_var(weight)
    return result


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
    *,
    keras: Any = None,
) -> Any:
    """Keras' ``load_model``, with the optimizer made data-parallel and its state kept.

    Nothing is broadcast. For other options than ``compression``, compile the model again with
    ``hvd.DistributedOptimizer(model.optimizer, ...)``, which keeps the state too.

    Args:
        filepath: A model in any format that this Keras reads.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: As in Keras. ``hvd.SyncBatchNormalization`` need not be listed.
        compression: ``hvd.Compression.fp16`` halves the bytes that travel.
        legacy_opts: Has no effect, since every kind of optimizer is made data-parallel.
        keras: The module that loads, such as ``tf_keras`` or a standalone ``keras``. By default it
            is ``tf.keras``, or for a file of Keras 2, ``tf_keras`` if the program has imported it.

    Raises:
        Whatever Keras raises for a file that it cannot load.

    Example:
        >>> model = hvd.load_model("model.keras") if hvd.rank() == 0 else build_model()
        >>> model.fit(data, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    """
    options = ReductionOptions(compression=compression)
    if keras is None:
        older = compat.imported_tf_keras()
        keras = older if older and models.is_file_of_keras_2(filepath) else compat.keras
    family = compat.keras_of_class(keras.Model)
    family.check_backend()
    known = {**{x.__name__: x for x in custom_optimizers or []}, **(custom_objects or {})}
    if family.is_standalone:
        makers = symbolic.makers(keras, known, lambda made: _distribute(made, options, None))
        return keras.models.load_model(filepath, {**known, **makers})
    # Keras 2 has a layer of the same name, which knows nothing of our ranks.
    known.setdefault("SyncBatchNormalization", SyncBatchNormalization.for_keras(keras))
    model = keras.models.load_model(filepath, known)
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None:
        _distribute(optimizer, options, None)
        # Loading may have built a train function that does not reduce.
        models.forget_train_function(model, subclassing.cannot_compile)
    return model
