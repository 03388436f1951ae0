"""Giving every rank the root's variables."""

from typing import Any, Iterable, List

from hvd_tf._core.process_sets import global_process_set, require_global
from hvd_tf._tensorflow import compat, keys, raw
from hvd_tf._tensorflow.compat import tf, v1


def flatten(variables: Iterable[Any]) -> List[Any]:
    """Each variable once, with partitioned ones replaced by their parts."""
    by_id = {}
    for variable in variables:
        for part in variable if isinstance(variable, compat.PartitionedVariable) else [variable]:
            if not compat.is_variable(part):
                raise TypeError(f"Expected a variable, not {part!r}.")
            by_id[id(part)] = part
    return list(by_id.values())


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
    require_global(process_set)
    variables = flatten(variables)
    members = sorted(zip(keys.of_variables(variables), variables), key=lambda pair: pair[0])
    # Lists that differ fail here, by name, before any variable has changed.
    labels = [_describe(key, variable) for key, variable in members]
    with tf.device("/cpu:0"):
        agreed = raw.broadcast([0], "broadcast_variables", root_rank, labels)
    assignments = []
    for key, variable in members:
        with tf.device(getattr(variable, "device", "") or None), tf.control_dependencies(agreed):
            (value,) = raw.broadcast([variable], f"value of {key.base}", root_rank)
            assigned = variable.assign(value)
        if not tf.executing_eagerly():
            assignments.append(assigned)
    if tf.executing_eagerly():
        return None
    return tf.group(agreed, assignments, name="broadcast_variables")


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
