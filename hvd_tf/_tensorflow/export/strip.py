"""Replaces our ops in a serialized graph with what they mean in a job of one rank."""

from typing import Any, Dict, List, Sequence, Tuple

from hvd_tf._core import reductions
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import nodes
from hvd_tf._tensorflow.ops.nodes import PREFIX, replace_op

# Inside a function, a reference to an output holds its name.
_OUTPUT_NAMES = {"Cast": "y", "Mul": "z", "ReadVariableOp": "value"}
# The sharded optimizer's ops that mean the same as another on one rank.
_LIKE = {"ReduceShares": "Allreduce", "GatherShares": "Broadcast", "Demand": "Query"}


def strip_collectives(graph_def: Any) -> Any:
    """Returns a copy of a graph that TensorFlow alone can load, as if the job had one rank.

    Args:
        graph_def: A ``GraphDef`` or ``MetaGraphDef``.

    Raises:
        TypeError: It is neither.
        ValueError: It holds a send or a recv, a damaged op, or one from a newer hvd_tf.

    Example::

        plain = hvd.strip_collectives(graph.as_graph_def())
    """
    if not isinstance(graph_def, (v1.GraphDef, v1.MetaGraphDef)):
        raise TypeError(
            f"Expected a GraphDef, such as graph.as_graph_def(), not {graph_def!r:.200}."
        )
    result = type(graph_def)()
    result.CopyFrom(graph_def)
    rewrite(result)
    return result


def rewrite(graph: Any) -> int:
    """In place. Returns how many ops it replaced."""
    if isinstance(graph, v1.MetaGraphDef):
        known = graph.meta_info_def.stripped_op_list.op
        for op in [op for op in known if op.name.startswith(PREFIX)]:
            known.remove(op)
        graph = graph.graph_def
    count = _Body(graph.node, False).rewrite({})
    for function in graph.library.function:
        count += _Body(function.node_def, True).rewrite(function.ret)
    return count


def _after(reference: str) -> str:
    return "^" + reference.partition(":")[0]


def _opened(node: Any) -> Tuple[str, List[str], List[str]]:
    """The gradient, the weight and its slots, and their shares, of an op that opens shares."""
    count = node.attr["N"].i
    weight, grad, _, _, *rest = [name for name in node.input if not name.startswith("^")]
    return grad, [weight, *rest[: count - 1]], rest[count - 1 :]


class _Body:
    """The nodes of a graph, or of one function."""

    def __init__(self, body: Any, is_function: bool) -> None:
        self._nodes, self._is_function = body, is_function
        self._names = {node.name for node in body}
        self._renamed: Dict[str, str] = {}

    def rewrite(self, results: Any) -> int:
        for node in self._nodes:  # undoes what was done for XLA
            if nodes.is_stand_in(node):
                node.CopyFrom(nodes.original(node))
            elif nodes.is_custom_call(node):  # only its token is still used
                replace_op(node, "Identity", node.input[:1], T=tf.int32)
                node.attr.pop("_output_shapes", None)
                self._renamed[f"{node.name}:results:0"] = f"{node.name}:output:0"
        ours = [node for node in self._nodes if node.op.startswith(PREFIX)]
        for node in [node for node in ours if node.op[len(PREFIX) :] in nodes.OF_TABLES]:
            raise ValueError(
                f"{node.name!r} belongs to a ShardedEmbedding, of which this graph has a part. "
                "Build the model inside `with hvd.whole_tables():` to export it."
            )
        # Closing shares reads the op that opened them, so it goes first.
        for node in sorted(ours, key=lambda node: node.op != f"{PREFIX}CloseShares"):
            self._node, kind = node, node.op[len(PREFIX) :]
            kind = _LIKE.get(kind, kind)
            if kind in ("Allreduce", "Reducescatter", "Broadcast", "Allgather", "Alltoall"):
                self._to_identity(kind)
            elif kind in ("Barrier", "Countdown", "Join", "Query", "Iteration", "ShareMemory"):
                self._to_constant(kind)
            elif kind in ("OpenShares", "OpenRefShares"):
                self._open_shares()
            elif kind == "CloseShares":
                self._close_shares(ours)
            elif kind in ("Send", "Recv"):
                raise ValueError(
                    f"{node.name!r} is a {kind.lower()}, which has no meaning without rank "
                    f"{node.attr['peer'].i}. Build the whole model in one graph to export it."
                )
            else:
                raise ValueError(f"{node.name!r} is a {node.op}, which needs a newer hvd_tf.")
        if self._is_function:
            for node in self._nodes:
                node.input[:] = [self._renamed.get(name, name) for name in node.input]
            results.update({key: self._renamed.get(name, name) for key, name in results.items()})
        return len(ours)

    def _to_constant(self, kind: str) -> None:
        node = self._node
        waits = [_after(name) for name in node.input if not name.startswith("^")]
        if kind in ("Barrier", "Countdown"):
            return replace_op(node, "NoOp", waits)
        is_one = kind == "Query" and node.attr["what"].s in (b"size", b"local_size", b"included")
        dtype = tf.int64 if kind in ("Iteration", "ShareMemory") else tf.int32
        replace_op(
            node, "Const", waits, dtype=dtype, value=v1.make_tensor_proto(int(is_one), dtype)
        )
        for output in ("last_rank", "value", "iteration", "receipt"):
            self._renamed[f"{node.name}:{output}:0"] = f"{node.name}:output:0"

    def _to_identity(self, kind: str) -> None:
        node = self._node
        inputs = [name for name in node.input if not name.startswith("^")]
        types = [tf.as_dtype(code) for code in node.attr["T"].list.type]
        if not 0 < len(types) <= len(inputs):
            raise ValueError(f"{node.name!r} has {len(inputs)} inputs for {len(types)} tensors.")
        count, self._first = len(types), (inputs[0], types[0])
        self._anchor = ""
        outputs = inputs[:count]
        if kind in ("Allreduce", "Reducescatter"):
            outputs = list(map(self._reduced, outputs, types))
        elif kind == "Allgather":
            outputs, types = [*outputs, self._constant([0] * count, tf.int64)], [*types, tf.int64]
        elif kind == "Alltoall":
            outputs, types = self._alltoall(inputs[0], types[0], inputs[-1]), [*types, tf.int32]
        replace_op(node, "IdentityN", outputs, T=types)
        old = [f"outputs:{i}" for i in range(count)]
        old.append("first_rows:0" if kind == "Allgather" else "received_splits:0")
        for index, name in enumerate(old):
            self._renamed[f"{node.name}:{name}"] = f"{node.name}:output:{index}"

    def _open_shares(self) -> None:
        """The one rank's shares are the flattened variables."""
        node, dtype = self._node, tf.as_dtype(self._node.attr["dtype"].type)
        grad, variables, shares = _opened(node)
        self._first, self._anchor = (grad, dtype), ""
        flat = self._constant([-1], tf.int32)
        self._wait_for(flat, node.input[2])
        wholes = [self._add("ReadVariableOp", [each], dtype=dtype) for each in variables[1:]]
        if "Ref" in node.op:
            wholes.insert(0, self._add("Identity", variables[:1], T=dtype))
        else:
            wholes.insert(0, self._add("ReadVariableOp", variables[:1], dtype=dtype))
        flats = [self._add("Reshape", [x, flat], T=dtype, Tshape=tf.int32) for x in [grad, *wholes]]
        writes = [self._add("AssignVariableOp", x, dtype=dtype) for x in zip(shares, flats[1:])]
        outputs = [flats[0], *wholes]
        replace_op(node, "IdentityN", [*outputs, *map(_after, writes)], T=[dtype] * len(outputs))
        for index, name in enumerate(
            ["gradient_share:0", *(f"memories:{i}" for i in range(len(wholes)))]
        ):
            self._renamed[f"{node.name}:{name}"] = f"{node.name}:output:{index}"

    def _close_shares(self, ours: Sequence[Any]) -> None:
        node, dtype = self._node, tf.as_dtype(self._node.attr["dtype"].type)
        opener = next((x for x in ours if _after(x.name) == _after(node.input[0])), None)
        if opener is None or "Open" not in opener.op:
            raise ValueError(f"{node.name!r} closes shares that {node.input[0]!r} did not open.")
        _, variables, shares = _opened(opener)
        self._wait_for(node.input[len(shares)])
        shape = self._add("Shape", [node.input[0]], T=dtype, out_type=tf.int32)
        writes = []
        for index, (variable, share) in enumerate(zip(variables, shares)):
            value = self._add("ReadVariableOp", [share], dtype=dtype)
            value = self._add("Reshape", [value, shape], T=dtype, Tshape=tf.int32)
            if index == 0 and "Ref" in opener.op:
                writes.append(self._add("Assign", [variable, value], T=dtype))
            else:
                writes.append(self._add("AssignVariableOp", [variable, value], dtype=dtype))
        replace_op(node, "Identity", [node.input[0], *map(_after, writes)], T=dtype)
        self._renamed[f"{node.name}:weight:0"] = f"{node.name}:output:0"

    def _wait_for(self, *integers: str) -> None:
        """Later reads follow these inputs, on which TensorFlow may have put the op's own waits."""
        copies = [self._add("Identity", [each], T=tf.int32) for each in integers]
        self._node.input.extend(map(_after, copies))

    def _reduced(self, tensor: str, dtype: Any) -> str:
        """Rounds and truncates where the engine would."""
        attributes = self._node.attr
        factors = [attributes[name].f for name in ("prescale", "postscale") if name in attributes]
        wire = attributes["wire"].s.decode()
        is_cast = (
            dtype in (tf.float32, tf.float64) and attributes["reduction"].i != reductions.Adasum
        )
        sent = tf.as_dtype(wire) if wire and is_cast else dtype
        working = tf.float64 if sent.is_integer else tf.float32 if sent.size == 2 else sent
        tensor = self._cast(tensor, dtype, sent)
        factors = [factor for factor in factors if factor != 1]
        for some in [[f] for f in factors] if sent.is_integer else [factors] * bool(factors):
            tensor = self._cast(tensor, sent, working)
            for factor in some:
                tensor = self._add("Mul", [tensor, self._constant(factor, working)], T=working)
            tensor = self._cast(tensor, working, sent)
        return self._cast(tensor, sent, dtype)

    def _alltoall(self, tensor: str, dtype: Any, splits: str) -> List[str]:
        def head(of: str, end: str, dtype: Any) -> str:
            return self._add("StridedSlice", [of, zero, end, one], T=dtype, Index=tf.int32)

        zero, one = self._constant([0], tf.int32), self._constant([1], tf.int32)
        if self._node.attr["equal"].b:
            splits = self._add("Shape", [tensor], T=dtype, out_type=tf.int32)
        rows = head(splits, one, tf.int32)
        return [head(tensor, rows, dtype), rows]

    def _cast(self, tensor: str, source: Any, target: Any) -> str:
        return tensor if source == target else self._add("Cast", [tensor], SrcT=source, DstT=target)

    def _constant(self, value: Any, dtype: Any) -> str:
        # A v1 loop or branch needs a constant to depend on an op inside it, other than a Switch.
        if not self._anchor:
            self._anchor = self._add("Identity", [self._first[0]], T=self._first[1])
        tensor = v1.make_tensor_proto(value, dtype)
        return self._add("Const", [_after(self._anchor)], dtype=dtype, value=tensor)

    def _add(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"{self._node.name}/{op}_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        # The op's control inputs may order the read of a reference variable.
        waits = [each for each in self._node.input if each.startswith("^")]
        node = self._nodes.add(name=name, device=self._node.device, input=waits)
        replace_op(node, op, inputs, **attributes)
        return f"{name}:{_OUTPUT_NAMES.get(op, 'output')}:0" if self._is_function else name
