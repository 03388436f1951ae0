"""Finds the collectives that running an op would start."""

from typing import Any, Dict, Iterable, Optional

from hvd_tf._tensorflow.ops import nodes, raw


def first_collective(op: Any) -> Optional[str]:
    """The key of a collective that the op depends on, even inside a function, or None."""
    library = op.graph.as_graph_def().library
    functions = {function.signature.name: function for function in library.function}
    return _search((each.node_def for each in nodes.with_earlier([op])), functions)


def _search(body: Iterable[Any], functions: Dict[str, Any]) -> Optional[str]:
    for node in map(nodes.original, body):
        if raw.is_collective(node.op):
            return node.attr["key"].s.decode()
        for name in nodes.callee_names(node):
            key = name in functions and _search(functions.pop(name).node_def, functions)
            if key:
                return key
    return None
