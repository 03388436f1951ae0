"""Catching up after ``join`` in an imported training graph, which has ops but no optimizer."""

import re
from typing import Any, Dict, Set

from hvd_tf._core import objects
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import raw
from hvd_tf._tensorflow.training import replica_set
from hvd_tf._tensorflow.training.equalizer import Equalizer

_NAME = "<imported variables after join>"


def catch_up(session: Any) -> None:
    """A collective. If all ranks train an imported graph, those behind the global step catch up."""
    graph = session.graph
    reduced = set() if replica_set.in_graph(graph) else _with_reduced_gradients(graph)
    counter = v1.train.get_global_step(graph) if reduced else None
    steps = objects.allgather_object(None if counter is None else session.run(counter), name=_NAME)
    if None not in steps and len(set(steps)) > 1:
        variables = replica_set.paired(_shared_variables(graph, reduced))
        Equalizer(_NAME, 0, session).equalize(variables, steps.index(max(steps)))


def _with_reduced_gradients(graph: Any) -> Set[str]:
    """An optimizer's ops have the names of their variables as labels."""
    return {
        tf.compat.as_str(label)
        for op in graph.get_operations()
        if raw.is_collective(op.type) and op.get_attr("process_set") == 0
        if re.search(b"(^|/)gradient of ", op.get_attr("key"))
        for label in op.get_attr("labels")
    }


def _shared_variables(graph: Any, reduced: Set[str]) -> Dict[str, Any]:
    """All but the trainable variables with no reduced gradient, and the slots named after them."""
    trainable = map(compat.variable_path, graph.get_collection(v1.GraphKeys.TRAINABLE_VARIABLES))
    local = tuple(f"{name}/" for name in trainable if name not in reduced)
    variables = graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    named = {compat.variable_path(each): each for each in variables}
    return {name: each for name, each in named.items() if not f"{name}/".startswith(local)}
