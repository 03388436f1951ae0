"""Rewrites the definition of one function, so that its collectives are a chain of custom calls.

XLA orders only by data, so a token passes from each call to the next. It also passes through the
loops, conditionals and calls that hold collectives, whose functions get one more argument for it.
"""

import collections
from typing import Any, Callable, Dict, List, Sequence

from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import nodes, xla_shapes
from hvd_tf._tensorflow.xla import schedule, stage

_SCOPE = "hvd_tf_xla/"
_START, _END = _SCOPE + "start", _SCOPE + "end"
_TOKEN = tf.int32
# The attributes that list the types of a caller's inputs and outputs.
_TYPE_LISTS = {
    "While": ["T"],
    **dict.fromkeys(["If", "Case", "StatefulPartitionedCall"], ["Tin", "Tout"]),
}
# Given a function's name and whether it must return the token, names a copy that takes the token.
WithToken = Callable[[str, bool], str]


def is_lowered(definition: Any) -> bool:
    return any(node.name == _END for node in definition.node_def)


def add_token(definition: Any, is_returned: bool) -> None:
    """Makes a lowered function's chain part of its caller's."""
    signature = definition.signature
    definition.arg_attr[len(signature.input_arg)].attr["_output_shapes"].list.shape.add()
    if "_input_shapes" in definition.attr:
        definition.attr["_input_shapes"].list.shape.add()
    argument = signature.input_arg.add(name="hvd_tf_token", type=_TOKEN.as_datatype_enum)
    start = next(node for node in definition.node_def if node.name == _START)
    nodes.replace_op(start, "Identity", [argument.name], T=_TOKEN)
    if is_returned:
        result = signature.output_arg.add(name="hvd_tf_next_token", type=argument.type)
        definition.ret[result.name] = f"{_END}:output:0"


def _drop_program_order(callers: Sequence[Any]) -> None:
    """``tf.function`` chains those that use no variable, but each rank may trace its own order."""

    def uses_variables(node: Any) -> bool:
        input_types = node.attr[_TYPE_LISTS[node.op][0]].list.type
        return tf.resource.as_datatype_enum in input_types

    chained = [node for node in callers if not uses_variables(node)]
    waits = {f"^{node.name}" for node in chained}
    for node in chained:
        node.input[:] = [name for name in node.input if name not in waits]


class Lowering:
    def __init__(self, definition: Any, graph: Any, with_token: WithToken) -> None:
        self._definition, self._graph, self._with_token = definition, graph, with_token
        self._outputs: Dict[str, str] = {}  # the new references to our ops' outputs
        self._token = self._constant(_START, tf.make_tensor_proto(0, _TOKEN))

    def run(self, callers: Dict[str, List[schedule.Key]]) -> None:
        """``callers`` has the keys inside each node whose functions hold any of our ops."""
        every = self._definition.node_def
        for node in every:
            if node.name in callers and node.op not in _TYPE_LISTS:
                what = f"the collectives in {node.name!r}"
                raise xla_shapes.refusal(what, f"they are inside an op of type {node.op}")
        callers = self._rename(callers)
        _drop_program_order([node for node in every if node.name in callers])
        for node in every:  # from a trace that was made outside XLA. The calls are counted instead
            if node.op == "HvdTfCountdown":
                nodes.stand_in(node, "NoOp", [])
        ours = [node for node in every if node.op.startswith(nodes.PREFIX)]
        queries = [node for node in ours if node.op == "HvdTfQuery"]
        others = [node for node in ours if node.op != "HvdTfQuery"]
        levels = schedule.levels(every, {x.name: nodes.key_of(x) for x in others}, callers)
        collectives = self._as_traced(others)
        assumptions = {self._answer(node) for node in queries} | {
            stage.assume("size", each.set_id)
            for each in collectives.values()
            if each.kind in xla_shapes.WITH_OTHER_ROWS
        }
        # Even with nothing to check: XLA would take a token that no call changes out of a loop.
        self._call(stage.configuration(sorted(assumptions), []), [], [])
        for level in levels:
            if level.stage:
                self._stage(level.stage, [collectives[node.name] for node in level.stage])
            for node in level.callers:
                self._pass_token(node)
        self._end()
        self._redirect(lambda reference: self._outputs.get(reference, reference))

    def _as_traced(self, ours: Sequence[Any]) -> Dict[str, stage.Collective]:
        """Finds each node's op by its key, since a definition may give it another name."""
        traced = collections.defaultdict(list)
        for op in self._graph.get_operations():
            if op.type.startswith(nodes.PREFIX):
                traced[op.type, nodes.key_of(op.node_def)].append(op)
        return {x.name: stage.Collective(traced[x.op, nodes.key_of(x)].pop(0)) for x in ours}

    def _end(self) -> None:
        # TensorFlow takes a custom call for stateless, so it would prune it, or merge two calls of
        # this function. A stateful op at the end, which draws zero random numbers, prevents both.
        self._add(_END, "Identity", [self._token], T=_TOKEN)
        name, empty = _SCOPE + "stateful", tf.make_tensor_proto([0], tf.int32)
        inputs = [self._constant(f"{name}_shape", empty), f"^{_END}"]
        self._add(name, "RandomStandardNormal", inputs, T=tf.int32, dtype=tf.float32)
        self._definition.signature.control_output.append("hvd_tf_end")
        self._definition.control_ret["hvd_tf_end"] = name

    def _rename(self, callers: Dict[str, Any]) -> Dict[str, Any]:
        """Saving would give a caller the output shapes of its namesake in the traced graph."""

        def renamed(reference: str) -> str:
            name = nodes.source_of(reference)
            return reference.replace(name, _SCOPE + name, 1) if name in callers else reference

        for node in self._definition.node_def:
            node.name = renamed(node.name)
        self._redirect(renamed)
        return {_SCOPE + name: held for name, held in callers.items()}

    def _redirect(self, new: Callable[[str], str]) -> None:
        for node in self._definition.node_def:
            node.input[:] = map(new, list(node.input))
        for results in (self._definition.ret, self._definition.control_ret):
            results.update({name: new(reference) for name, reference in results.items()})

    def _answer(self, query: Any) -> stage.Assumption:
        answer = stage.assume(query.attr["what"].s.decode(), query.attr["process_set"].i)
        value = tf.make_tensor_proto(answer.value, tf.int32)
        nodes.stand_in(query, "Const", [], dtype=tf.int32, value=value)
        self._outputs[f"{query.name}:value:0"] = f"{query.name}:output:0"
        return answer

    def _stage(self, members: Sequence[Any], collectives: Sequence[stage.Collective]) -> None:
        operands = list(map(self._operands, members, collectives))
        for i in self._to_post(members, collectives):
            self._call(
                stage.configuration([], [collectives[i]]), operands[i], [], nodes.POST_TARGET
            )
        results = [
            (shape, tensor.dtype)
            for x in collectives
            for shape, tensor in zip(x.results, x.tensors)
        ]
        outputs = iter(self._call(stage.configuration([], collectives), sum(operands, []), results))
        for node, collective in zip(members, collectives):
            self._take_results(node, collective, [next(outputs) for _ in collective.results])

    def _operands(self, node: Any, collective: stage.Collective) -> List[Any]:
        operands = []
        for reference, tensor in zip(node.input, collective.tensors + collective.counters):
            # The call trusts the traced shape, which a wrong set_shape could have given.
            name, dtype = self._new_name("operand"), tensor.dtype
            checked = self._add(name, "EnsureShape", [reference], T=dtype, shape=tensor.shape)
            operands.append((checked, dtype))
        return operands

    def _to_post(
        self, members: Sequence[Any], collectives: Sequence[stage.Collective]
    ) -> List[int]:
        """Those that leave before their stage, in the order in which their inputs were traced."""
        large = [i for i, each in enumerate(collectives) if each.gains_by_leaving_early()]
        if len(large) < 2:
            return []
        places = {node.name: place for place, node in enumerate(self._definition.node_def)}

        def ready_at(i: int) -> int:
            return max(places.get(nodes.source_of(name), -1) for name in members[i].input)

        return sorted(large, key=ready_at)[:-1]  # the stage itself follows the last at once

    def _take_results(self, node: Any, collective: stage.Collective, results: List[str]) -> None:
        if not results:
            return nodes.stand_in(node, "NoOp", [])
        for i in range(len(results)):
            self._outputs[f"{node.name}:outputs:{i}"] = f"{node.name}:output:{i}"
        types, last = [tensor.dtype for tensor in collective.tensors], collective.last_output()
        if last is not None:
            constant = self._constant(self._new_name("rows"), last)
            results, types = [*results, constant], [*types, tf.as_dtype(last.dtype)]
            # Not through the node: XLA would take all its inputs for constants to be compiled in.
            for output in ("first_rows", "received_splits"):
                self._outputs[f"{node.name}:{output}:0"] = constant
        nodes.stand_in(node, "IdentityN", results, T=types)

    def _call(
        self,
        configuration: bytes,
        operands: List[Any],
        results: List[Any],
        target: bytes = nodes.CALL_TARGET,
    ) -> List[str]:
        references, operand_types = zip((self._token, _TOKEN), *operands)
        result_shapes, result_types = zip((tf.TensorShape([]), _TOKEN), *results)
        name = self._new_name("stage")
        self._add(
            name,
            "XlaCustomCallV2",
            references,
            call_target_name=target,
            backend_config=configuration,
            has_side_effect=True,
            operand_dtypes=list(operand_types),
            result_dtypes=list(result_types),
            result_shapes=list(result_shapes),
        )
        self._token, *outputs = (f"{name}:results:{i}" for i in range(len(result_types)))
        return outputs

    def _pass_token(self, node: Any) -> None:
        for attribute, function in nodes.functions_of(node):
            function.name = self._with_token(function.name, attribute != "cond")
        for attribute in _TYPE_LISTS[node.op]:
            types = node.attr[attribute].list.type
            types.append(_TOKEN.as_datatype_enum)
        for attribute in ("output_shapes", "_output_shapes"):
            if attribute in node.attr and node.attr[attribute].list.shape:
                node.attr[attribute].list.shape.add()
        node.ClearField("experimental_type")  # it has an entry for each output
        node.input.insert(sum(not name.startswith("^") for name in node.input), self._token)
        self._token = f"{node.name}:output:{len(types) - 1}"

    def _new_name(self, what: str) -> str:
        return f"{_SCOPE}{what}_{len(self._definition.node_def)}"

    def _constant(self, name: str, value: Any) -> str:
        return self._add(name, "Const", [], dtype=tf.as_dtype(value.dtype), value=value)

    def _add(self, name: str, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        nodes.replace_op(self._definition.node_def.add(name=name), op, inputs, **attributes)
        return f"{name}:output:0"
