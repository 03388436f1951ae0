"""Giving every rank the root's variables."""

from typing import Any, Iterable, List, Optional

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, raw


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
        if not isinstance(layer, tf.keras.layers.Layer):
            raise ValueError(f"local_layers must be Keras layers, not {layer!r}.")
    return [weight for layer in layers for weight in layer.trainable_weights]


@compat.entry_point
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: Any = global_process_set,
    inplace: bool = False,
) -> Any:
    """Assigns the root's values: at once when eager, and otherwise when the returned op runs.

    ``inplace`` changes nothing; the result is the same.
    """
    agreed, _, assignments = _assign(flatten(variables), root_rank, id_of(process_set), "")
    if tf.executing_eagerly():
        return None
    return tf.group(agreed, assignments, name="broadcast_variables")


@compat.entry_point
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> List[Any]:
    """Overwrites the variables with the root's, and returns their new values."""
    variables = list(variables)
    distinct = flatten(variables)
    prefix = f"{name}/" if name else ""
    _, values, assignments = _assign(distinct, root_rank, id_of(process_set), prefix)
    by_id = dict(zip(map(id, distinct), values))
    with tf.control_dependencies(assignments):
        return [tf.stop_gradient(by_id[id(part)]) for each in variables for part in flatten([each])]


def _assign(variables: List[Any], root_rank: int, set_id: int, prefix: str) -> Any:
    """Returns the check that the lists agree, the root's values, and the assignments."""
    members = sorted(zip(keys.of_variables(variables), variables), key=lambda pair: pair[0])
    # Lists that differ fail here, by name, before any variable has changed.
    labels = [_describe(key, variable) for key, variable in members]
    with tf.device("/cpu:0"):
        agreed = raw.broadcast([0], f"{prefix}broadcast_variables", set_id, root_rank, labels)
    values, assignments = {}, []
    for key, variable in members:
        with tf.device(getattr(variable, "device", "") or None), tf.control_dependencies(agreed):
            (value,) = raw.broadcast([variable], f"{prefix}value of {key.base}", set_id, root_rank)
            assigned = variable.assign(value)
        values[id(variable)] = value
        if not tf.executing_eagerly():
            assignments.append(assigned)
    return agreed, [values[id(variable)] for variable in variables], assignments


def _describe(key: keys.VariableKey, variable: Any) -> str:
    name = key.path if key.base == key.path else f"{key.path} ({key.base})"
    shape = tf.TensorShape(variable.shape)
    dimensions = "[?]" if shape.ndims is None else shape.as_list()
    return f"{name}: {tf.as_dtype(variable.dtype).base_dtype.name} {dimensions}"


def broadcast_global_variables(root_rank: int) -> Any:
    """An op that assigns the root's values to the graph's global variables, as they are now."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "Eager programs have no global variables. Use hvd.broadcast_variables(variables, "
            f"{root_rank})."
        )
    return broadcast_variables(v1.global_variables(), root_rank)
