"""Giving every rank the root's variables."""

import re
import warnings
from typing import Any, Iterable, List, Optional

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import broadcast, call_site, keys
from hvd_tf._tensorflow.tables import parts, restoring
from hvd_tf._tensorflow.training import (
    replica_set,
    skipped_broadcasts,
    variable_marks,
    variable_names,
)

_VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")


def flatten(variables: Iterable[Any]) -> List[Any]:
    """Each variable once, with partitioned ones replaced by their parts."""
    by_id = {}
    for variable in variables:
        for part in variable if isinstance(variable, compat.PartitionedVariable) else [variable]:
            if not compat.is_variable(part):
                raise TypeError(f"Expected a variable, not {part!r}.")
            by_id[id(part)] = part
    return list(by_id.values())


def of_layers(layers: Any) -> List[Any]:
    """The trainable weights of one Keras layer, of several, or of None."""
    if layers is None:
        return []
    layers = list(layers) if hasattr(layers, "__iter__") else [layers]
    for layer in layers:
        if not hasattr(layer, "trainable_weights"):  # the layer may be of any Keras
            raise ValueError(f"local_layers must be Keras layers, not {layer!r}.")
    return [weight for layer in layers for weight in layer.trainable_weights]


@compat.entry_point
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: Any = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives the variables the values that they have on one rank.

    Variables are paired by name, or by position where names repeat. In an eager call, names may
    also differ in the numbers and scopes that Keras adds. Each rank keeps its part of a
    ``ShardedEmbedding``, or gets it from the checkpoint that the root has restored.

    Args:
        variables: TensorFlow or Keras variables.
        root_rank: The rank whose values all ranks get.
        process_set: The ranks that take part.
        inplace: Has no effect. The result is the same.

    Returns:
        In a graph, the op that assigns. An eager call assigns at once, and returns None.

    Raises:
        TypeError: Something in the list is not a variable.
        tf.errors.FailedPreconditionError: The ranks' lists differ. No variable has changed.

    Example:
        >>> hvd.broadcast_variables(model.variables, root_rank=0)
    """
    return broadcast_named(variables, root_rank, process_set, None)


def broadcast_named(
    variables: Iterable[Any], root_rank: int, process_set: Any, name: Optional[str]
) -> Any:
    """``broadcast_variables``, with a name that keeps it apart from other models' broadcasts."""
    variables = flatten(variables)
    if tf.executing_eagerly() and skipped_broadcasts.skips(variables):
        return None
    agreed, _, assignments = _assign(variables, root_rank, process_set, name)
    if tf.executing_eagerly():
        return None
    op = tf.group(agreed, assignments, name="broadcast_variables")
    skipped_broadcasts.watch(op, variables)
    return op


@compat.entry_point
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> List[Any]:
    """Like ``broadcast_variables``, but returns the variables' new values.

    Args:
        variables: TensorFlow or Keras variables.
        root_rank: The rank whose values all ranks get.
        name: Keeps this call apart from those of other threads.
        process_set: The ranks that take part.

    Raises:
        TypeError: Something in the list is not a variable.
        tf.errors.FailedPreconditionError: The ranks' lists differ. No variable has changed.

    Example:
        >>> (step,) = hvd.broadcast_([global_step], root_rank=0)
    """
    variables = list(variables)
    distinct = flatten(variables)
    _, values, assignments = _assign(distinct, root_rank, process_set, name)
    by_id = dict(zip(map(id, distinct), values))
    with tf.control_dependencies(assignments):
        return [tf.stop_gradient(by_id[id(part)]) for each in variables for part in flatten([each])]


def _assign(variables: List[Any], root_rank: int, process_set: Any, name: Optional[str]) -> Any:
    """Returns the check that the lists agree, the root's values, and the assignments."""
    set_id = id_of(process_set)
    prefix = f"{name}/" if name else keys.model_prefix(set_id)
    tables = list(filter(None, map(parts.find, variables)))
    given, variables = variables, [each for each in variables if not parts.of(each)]
    if tf.executing_eagerly():
        variable_names.agree(variables, root_rank, process_set, f"{prefix}names of variables")
        names = keys.of_variables(variables)
    elif keys.v1_graph() is None:
        names = variable_names.keys_without_optimizer_scopes(variables)
    else:
        names = keys.of_variables(variables)
    members = sorted(zip(names, variables), key=lambda pair: pair[0])
    # Lists that differ fail here, by name, before any variable has changed.
    labels = [_describe(key, variable) for key, variable in members]
    with tf.device("/cpu:0"):
        agreed = broadcast.by_key([0], f"{prefix}broadcast_variables", set_id, root_rank, labels)
    values, assignments = {}, []
    for key, variable in members:
        with tf.device(getattr(variable, "device", "") or None), tf.control_dependencies(agreed):
            (value,) = broadcast.by_key(
                [variable], f"{prefix}value of {key.base}", set_id, root_rank
            )
            assigned = variable.assign(value)
        values[id(variable)] = value
        if not tf.executing_eagerly():
            assignments.append(assigned)
    if tables and process_set is global_process_set:
        with tf.control_dependencies(agreed):
            assignments += filter(None, [restoring.after_broadcast(tables, root_rank)])
    variable_marks.note_broadcast(variables, names, root_rank, set_id)
    if tf.executing_eagerly():
        replica_set.restart_after_broadcast(variables, process_set)
    return agreed, [values.get(id(variable), variable) for variable in given], assignments


def _describe(key: keys.VariableKey, variable: Any) -> str:
    name = key.path if key.base == key.path else f"{key.path} ({key.base})"
    return f"{name}: {variable_names.kind_of(variable)}"


def broadcast_global_variables(root_rank: int) -> Any:
    """Builds an op that gives the graph's global variables the values that they have on one rank.

    It covers the variables that exist now, so call it after building the model and the optimizer.
    A trainable variable that is made later causes a warning. Variables that were given to
    ``register_local_var`` keep their values, and so do their slots.

    Args:
        root_rank: The rank whose values all ranks get.

    Raises:
        RuntimeError: Eager execution is on, where there are no global variables.

    Example:
        >>> train = optimizer.minimize(loss)
        >>> broadcast = hvd.broadcast_global_variables(0)
        >>> session.run(tf.compat.v1.global_variables_initializer())
        >>> session.run(broadcast)
    """
    if tf.executing_eagerly():
        raise RuntimeError(
            "Eager programs have no global variables. Use hvd.broadcast_variables(variables, "
            f"{root_rank})."
        )
    variables = v1.global_variables()
    local = replica_set.local_state(keys.v1_graph(), variables)
    op = broadcast_variables([each for each in variables if id(each) not in local], root_rank)
    _warn_of_next_trainable_variable(v1.get_default_graph(), call_site.here())
    return op


def _warn_of_next_trainable_variable(graph: Any, place: str) -> None:
    """Watches the graph's collections, since nothing else of ours need ever see that variable."""

    def add_to_collection(name: str, value: Any) -> None:
        type(graph).add_to_collection(graph, name, value)
        # The standalone Keras calls its optimizers' slots trainable, and makes them in this scope.
        is_slot = re.match(r"training(_\d+)?/", graph.get_name_scope() or "")
        if name == v1.GraphKeys.TRAINABLE_VARIABLES and not is_slot:
            del graph.add_to_collection
            # A resource variable joins the collection before it has a name, but its op has one.
            *_, made = (op for op in graph.get_operations() if op.type in _VARIABLE_OPS)
            warnings.warn(
                f"broadcast_global_variables at {place} misses {made.name!r}, "
                f"which is made later, at {call_site.here()}. Unless another broadcast covers it, "
                "each rank starts from its own value. Build the broadcast after the whole model.",
                stacklevel=2,
            )

    graph.add_to_collection = add_to_collection
