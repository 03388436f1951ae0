"""Reads and edits our ops in serialized graphs and functions."""

from typing import Any, Iterable, List, Sequence, Set, Tuple

from hvd_tf._tensorflow.compat import tf, v1

PREFIX = "HvdTf"
# Saved models hold these names.
CALL_TARGET, POST_TARGET = b"hvd_tf_stage", b"hvd_tf_post"
OF_TABLES = ("SplitIds", "OwnIds", "LookedUp", "SplitRows", "OwnRows", "RowsToApply")
_ORIGINAL = "_hvd_tf_original"


def kind_of(op_type: str) -> str:
    return op_type[len(PREFIX) :].lower()


def key_of(node: Any) -> Tuple[int, str]:
    """A collective's process set and key."""
    return node.attr["process_set"].i, node.attr["key"].s.decode()


def source_of(reference: str) -> str:
    """The name of the node behind an input."""
    return reference.lstrip("^").partition(":")[0]


def functions_of(node: Any) -> List[Tuple[str, Any]]:
    """The functions in a node's attributes, each with the attribute's name."""
    return [
        (name, function)
        for name, value in node.attr.items()
        for function in ([value.func] if value.HasField("func") else value.list.func)
    ]


def callee_names(node: Any) -> List[str]:
    """Includes the node's type, which may be a function too."""
    return [node.op, *(function.name for _, function in functions_of(node))]


def with_earlier(ops: Iterable[Any]) -> Set[Any]:
    """These ops of a graph, and all that they depend on."""
    seen = set(ops)
    stack = list(seen)
    while stack:
        op = stack.pop()
        earlier = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - seen
        seen |= earlier
        stack += earlier
    return seen


def replace_op(node: Any, op: str, inputs: Sequence[str], **attributes: Any) -> None:
    """Keeps the node's name, device and control inputs, so that all who use it still can."""
    node.op = op
    node.input[:] = [*inputs, *(name for name in node.input if name.startswith("^"))]
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    for name, value in attributes.items():
        node.attr[name].CopyFrom(_value(value))


def _value(value: Any) -> Any:
    if isinstance(value, list):
        items = list(map(_value, value))
        field = items[0].WhichOneof("value")
        return v1.AttrValue(list={field: [getattr(item, field) for item in items]})
    if isinstance(value, tf.DType):
        return v1.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, tf.TensorShape):
        return v1.AttrValue(shape=value.as_proto())
    return v1.AttrValue(**{{bytes: "s", bool: "b"}.get(type(value), "tensor"): value})


def stand_in(node: Any, op: str, inputs: Sequence[str], **attributes: Any) -> None:
    """As ``replace_op``, in a function that XLA compiles. The node remembers what it was."""
    node.attr[_ORIGINAL].s = node.SerializeToString()
    replace_op(node, op, inputs, **attributes)


def is_stand_in(node: Any) -> bool:
    return _ORIGINAL in node.attr


def original(node: Any) -> Any:
    """The op that a node stands in for, or else the node."""
    return v1.NodeDef.FromString(node.attr[_ORIGINAL].s) if is_stand_in(node) else node


def is_custom_call(node: Any) -> bool:
    targets = CALL_TARGET, POST_TARGET
    return node.op == "XlaCustomCallV2" and node.attr["call_target_name"].s in targets
