"""What one run of a session does, by the ops that it depends on."""

from typing import Any, Dict, Iterator, List, Sequence, Set

from hvd_tf._tensorflow.compat import runs, tf, v1
from hvd_tf._tensorflow.ops import nodes, raw

# Any other op that takes a variable may write to it.
READS = {
    *["Identity", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "Gather", "GatherV2"],
    *["Shape", "VariableShape", "IsVariableInitialized", "VarIsInitializedOp", "SaveV2"],
    "HvdTfLookedUp",
}
# These pass a variable into a cond or a loop.
_CARRIERS = {"Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter"}
_VARIABLES = {"VarHandleOp", "VariableV2", "Variable"}
_RESOURCE = tf.resource.as_datatype_enum
_BATCH_READS = {"IteratorGetNext", "IteratorGetNextSync"}


class Effects:
    """Variables are the global ones, by their names."""

    def __init__(self, graph: Any, targets: Sequence[Any], fetches: Sequence[Any]) -> None:
        ops = nodes.with_earlier([*targets, *(each.op for each in fetches)])
        variables = graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        functions = runs.function_definitions(graph)
        writers = {x.name: ops & set(_writers(x.op.outputs[0], functions)) for x in variables}
        self.written = {x.name: x for x in variables if writers[x.name]}
        collectives = _collectives(graph, ops)
        self.communicates = bool(collectives)
        self.is_broadcast = any(map(_starts_broadcast, collectives))
        late = _after_all(graph, ops, collectives) if self.written and collectives else set()
        # A run that fails in a collective may have changed these, and no others.
        self.early = {x: v for x, v in self.written.items() if not writers[x] <= late}
        integers = nodes.with_earlier(x.op for x in fetches if x.dtype.base_dtype.is_integer)
        self.reported = {x.name for x in variables if is_counter(x) and x.op in integers}
        self.batch_reads = [op for op in ops if op.type in _BATCH_READS]
        # For each iterator that the run initializes, whether a variable decides its data.
        self.rewound = {
            op.inputs[1].op.name: any(x.type in _VARIABLES for x in nodes.with_earlier([op]))
            for op in ops
            if op.type == "MakeIterator"
        }


def is_counter(variable: Any) -> bool:
    return variable.dtype.base_dtype.is_integer and variable.shape.ndims == 0


def _writers(variable: Any, functions: Dict[str, Any]) -> Iterator[Any]:
    """``variable`` is a handle or a reference."""
    for op in variable.consumers():
        if op.type in _CARRIERS or (op.type not in READS and _only_reads(op.node_def, functions)):
            for output in op.outputs:
                if output.dtype == variable.dtype and _is_variable(output):
                    yield from _writers(output, functions)
        elif op.type not in READS and (variable.dtype == tf.resource or _takes_reference(op)):
            yield op


def _only_reads(call: Any, functions: Dict[str, Any]) -> bool:
    """Whether the node calls functions, as a v2 cond does, which only read their variables."""
    callees = [functions[name] for name in nodes.callee_names(call) if name in functions]
    for callee in callees:
        handles = [x.name for x in callee.signature.input_arg if x.type == _RESOURCE]
        for handle in handles:  # which grows
            for node in callee.node_def:
                inputs = [nodes.source_of(x) for x in node.input if not x.startswith("^")]
                if handle not in inputs:
                    continue
                if node.op in _CARRIERS or _only_reads(node, functions):
                    handles.append(node.name)
                elif node.op not in READS:
                    return False
    return bool(callees)


def _is_variable(tensor: Any) -> bool:
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def _takes_reference(op: Any) -> bool:
    return op.type.startswith(nodes.PREFIX) or any(each.is_ref for each in op.op_def.input_arg)


def _starts_broadcast(op: Any) -> bool:
    return op.type == "HvdTfBroadcast" and b"broadcast_variables" in op.get_attr("key")


def _collectives(graph: Any, ops: Set[Any]) -> List[Any]:
    """With the ops that call a function which holds one."""
    bodies, known = runs.function_bodies(graph), {}

    def communicates(node: Any) -> bool:
        return raw.is_collective(nodes.original(node).op) or any(
            map(holds_one, nodes.callee_names(node))
        )

    def holds_one(name: str) -> bool:
        if name not in known:
            known[name] = False  # for a function that calls itself
            known[name] = any(map(communicates, bodies.get(name, ())))
        return known[name]

    if any(map(holds_one, bodies)):
        return [op for op in ops if communicates(op.node_def)]
    return [op for op in ops if raw.is_collective(op.type)]


def _after_all(graph: Any, ops: Set[Any], collectives: List[Any]) -> Set[Any]:
    """The ops that start only when all the collectives are done. In a loop, none can be told."""
    bits = {op: 1 << place for place, op in enumerate(collectives)}
    awaited: Dict[Any, int] = {}
    for op in filter(ops.__contains__, graph.get_operations()):  # inputs come first
        mask = 0
        for earlier in [*op.control_inputs, *(each.op for each in op.inputs)]:
            mask |= awaited.get(earlier, 0) | bits.get(earlier, 0)
        if mask and op.type.endswith("NextIteration"):
            return set()
        awaited[op] = mask
    return {op for op, mask in awaited.items() if mask == (1 << len(bits)) - 1}
