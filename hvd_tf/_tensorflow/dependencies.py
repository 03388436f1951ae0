"""Finds the collectives that running an op would start."""

from typing import Any, Dict, Iterable, Optional

from hvd_tf._tensorflow import raw


def first_collective(op: Any) -> Optional[str]:
    """The key of a collective that the op depends on, even inside a function, or None."""
    seen, stack = {op}, [op]
    while stack:
        op = stack.pop()
        for earlier in {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - seen:
            seen.add(earlier)
            stack.append(earlier)
    library = op.graph.as_graph_def().library
    functions = {function.signature.name: function for function in library.function}
    return _search((each.node_def for each in seen), functions)


def _search(nodes: Iterable[Any], functions: Dict[str, Any]) -> Optional[str]:
    for node in nodes:
        if node.op in raw.OP_TYPES:
            return node.attr["key"].s.decode()
        callees = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in (node.op, *callees):
            key = name in functions and _search(functions.pop(name).node_def, functions)
            if key:
                return key
    return None
