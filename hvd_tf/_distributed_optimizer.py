"""``hvd.DistributedOptimizer``, which takes v1 and Keras optimizers alike."""

from typing import Any, Optional

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.training import combinations, local_steps
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow.compat import tf, v1, v1_optimizer
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.training import optimizer as v1_optimizers
from hvd_tf._tensorflow.training.sharded_optimizer import ShardedOptimizer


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
    sharded: bool = False,
    check_replicas: bool = True,
    sync_every: int = 1,
) -> Any:
    """Wraps an optimizer so that ``compute_gradients`` reduces.

    Clipping or loss scaling before ``apply_gradients`` therefore sees the reduced values.

    Args:
        optimizer: A ``tf.compat.v1.train.Optimizer`` or a Keras optimizer.
        name: The same on every rank. It keeps apart models that train at the same time.
        use_locking: As for any v1 optimizer.
        device_dense, device_sparse: As for ``allreduce``.
        compression: As for ``allreduce``, or ``Compression.low_rank(rank)``.
        sparse_as_dense: Turns ``tf.IndexedSlices`` into dense tensors first.
        backward_passes_per_step: How many passes to sum before reducing and applying.
        op: As for ``allreduce``. With ``Adasum``, each rank steps and the changes are merged.
        gradient_predivide_factor: Divides before the sum, and multiplies after it.
        average_aggregated_gradients: Divides the sum of the passes by their number.
        num_groups: Deprecated; use ``groups``.
        groups: A number of groups, or lists of variables. Each group is one op.
        process_set: The ranks that take part.
        scale_local_gradients: Divides the gradients of ``register_local_var``'s variables by the
            number of ranks.
        sharded: Each rank of a host updates only its share of the weights, and the host keeps one
            copy of the optimizer's state. Checkpoints stay ordinary.
        check_replicas: Compares the ranks' variables after the 8th update and then rarely. Those
            that differ get the root's values, with a warning.
        sync_every: Each rank takes so many updates alone, and then the ranks average their weights.
            End a training loop of your own with ``hvd.join()``. See docs/slow-links.md.

    Raises:
        TypeError: ``optimizer`` is no optimizer.
        ValueError: An option is invalid, or does not go with another, or ``sharded`` is set for
            an optimizer that may need whole variables.

    Example::

        optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(1e-3))
        train_op = optimizer.minimize(loss)
    """
    arguments = dict(locals())
    if not isinstance(optimizer, v1.train.Optimizer):
        if not hasattr(optimizer, "get_config"):
            raise TypeError(f"Expected a Keras or tf.compat.v1.train.Optimizer, not {optimizer!r}.")
        from hvd_tf._keras import optimizer as keras_optimizers  # importing Keras takes seconds

        del arguments["use_locking"]
        return keras_optimizers.DistributedOptimizer(**arguments)

    options = ReductionOptions.from_arguments(arguments)
    if tf.executing_eagerly():
        options.check(combinations.V1, combinations.EAGER)
    local_steps.check_rule(type(v1_optimizer.without_scaler(optimizer)), sync_every)
    if sync_every > 1:  # Keras 2 also trains with a v1 optimizer
        from hvd_tf._keras import compat as keras_compat
        from hvd_tf._keras import round_ends

        round_ends.add_to_every_fit(keras_compat.keras_of(optimizer))
    if options.op == reductions.Adasum:
        return v1_optimizers.AdasumOptimizer(optimizer, name, use_locking, options)
    if options.sharded:
        return ShardedOptimizer(optimizer, name, use_locking, options)
    return v1_optimizers.DistributedOptimizer(optimizer, name, use_locking, options)
