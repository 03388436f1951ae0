"""Finds the collectives that running an op would start."""

import re
from typing import Any, Dict, Iterable, Optional, Sequence

from hvd_tf._tensorflow.ops import nodes, raw

_REDUCTIONS = ("HvdTfAllreduce", "HvdTfAllgather", "HvdTfReducescatter", "HvdTfReduceShares")
GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")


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


def are_unreduced(grads: Sequence[Any]) -> bool:
    """Whether no reduction lies between the backward pass and these tensors of a graph."""
    stack = [grad.op for grad in grads]
    graph, seen, is_traced = stack[0].graph, set(stack), False
    while stack:
        op = stack.pop()
        if op.type in _REDUCTIONS:
            return False
        if GRADIENT_SCOPE.search(op.name):  # stop here: the forward pass may reduce too
            is_traced = True
            continue
        if any(v.func.name for v in op.node_def.attr.values()) and first_collective(op):
            return False
        earlier = {tensor.op for tensor in op.inputs} - seen
        seen |= earlier
        stack += earlier
    # Gradients that are fed, or summed in variables, may have been reduced in another run.
    return is_traced or not any(op.type in _REDUCTIONS for op in graph.get_operations())


def _search(body: Iterable[Any], functions: Dict[str, Any]) -> Optional[str]:
    for node in map(nodes.original, body):
        if raw.is_collective(node.op):
            return node.attr["key"].s.decode()
        for name in nodes.callee_names(node):
            key = name in functions and _search(functions.pop(name).node_def, functions)
            if key:
                return key
    return None
