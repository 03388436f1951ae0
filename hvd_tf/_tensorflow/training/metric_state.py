"""Reads from the graph of a metric's update whether each of its variables is a sum over batches.

A variable is one if the update only ever adds to it, and if nothing that it adds depends on the
state so far. The ranks' states of such a variable add up to that of one process.
"""

import collections
from typing import Any, Dict, Hashable, Iterable, List, Optional, Set

from hvd_tf._tensorflow.ops import nodes

_READS = {
    *["ReadVariableOp", "ResourceGather", "ResourceGatherNd", "Gather", "GatherV2", "Shape"],
    *["VariableShape", "IsVariableInitialized", "VarIsInitializedOp"],
}
_ALIASES = {"Switch", "RefSwitch", "Enter", "RefEnter", "RefIdentity"}
_ADDITIONS = {
    *["AssignAdd", "AssignAddVariableOp", "ScatterAdd", "ResourceScatterAdd"],
    *["AssignSub", "AssignSubVariableOp", "ScatterSub", "ResourceScatterSub"],
    *["ScatterNdAdd", "ResourceScatterNdAdd", "ScatterNdSub", "ResourceScatterNdSub"],
}
_ASSIGNMENTS = {"Assign", "AssignVariableOp"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}  # the first input chooses the function
_LOOPS = {"While", "StatelessWhile"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_RESOURCE = 20  # DT_RESOURCE in a NodeDef


def written(
    body: Iterable[Any], functions: Dict[str, Any], variables: Dict[str, Hashable]
) -> Dict[Hashable, bool]:
    """Says of each of the variables that these nodes write to whether it is a sum.

    ``variables`` has a label for each, by the name of its node. ``functions`` has the definitions
    of those that the nodes call.
    """
    body = list(body)
    changed = _Body(body, functions, variables, set()).writes()
    state = {name: label for name, label in variables.items() if label in changed}
    return _Body(body, functions, state, set()).writes()


def _inputs(node: Any) -> List[str]:
    return [nodes.source_of(name) for name in node.input if not name.startswith("^")]


class _Body:
    """The nodes of a graph or of a function. ``tainted`` names inputs that depend on the state."""

    def __init__(
        self,
        body: Iterable[Any],
        functions: Dict[str, Any],
        variables: Dict[str, Hashable],
        tainted: Set[str],
    ) -> None:
        self._nodes, self._functions = {node.name: node for node in body}, functions
        self._variables, self._tainted = dict(variables), {*variables, *tainted}
        users = collections.defaultdict(list)
        for node in self._nodes.values():
            for name in _inputs(node):
                users[name].append(node)
        stack = list(variables)
        while stack:
            name = stack.pop()
            for node in users[name]:
                is_handle = node.op == "Identity" and node.attr["T"].type == _RESOURCE
                if (node.op in _ALIASES or is_handle) and _inputs(node)[0] == name:
                    self._variables[node.name] = self._variables[name]
                    stack.append(node.name)
        stack = list(self._tainted)
        while stack:
            fresh = {node.name for node in users[stack.pop()]} - self._tainted
            self._tainted |= fresh
            stack += fresh

    def writes(self) -> Dict[Hashable, bool]:
        found: Dict[Hashable, bool] = {}
        for node in self._nodes.values():
            for label, is_sum in self._writes_of(node):
                found[label] = found.get(label, True) and is_sum
        return found

    def _writes_of(self, node: Any) -> List[Any]:
        inputs = _inputs(node)
        taken = [self._variables[name] for name in inputs if name in self._variables]
        if not taken or node.op in _READS or node.op == "Identity" or node.name in self._variables:
            return []
        if node.op in {*_BRANCHES, *_LOOPS, *_CALLS} or node.op in self._functions:
            return self._writes_in_functions(node, inputs)
        if inputs[0] not in self._variables:  # the value of a reference variable, in a branch
            return []
        if node.op in _ADDITIONS:
            is_sum = self._tainted.isdisjoint(inputs[1:])
        elif node.op in _ASSIGNMENTS:
            is_sum = self._shifted(inputs[1]) == taken[0]
        else:
            is_sum = False
        return [(taken[0], is_sum and not self._is_chosen_by_state(inputs[0]))]

    def _writes_in_functions(self, node: Any, inputs: List[str]) -> List[Any]:
        # A loop may carry the state from one iteration into the next.
        is_plain = node.op not in _LOOPS
        if node.op in _BRANCHES:
            is_plain = inputs.pop(0) not in self._tainted
        found = []
        for function in filter(None, map(self._functions.get, nodes.callee_names(node))):
            given = dict(zip((each.name for each in function.signature.input_arg), inputs))
            variables = {x: self._variables[y] for x, y in given.items() if y in self._variables}
            tainted = {x for x, y in given.items() if y in self._tainted}
            inner = _Body(function.node_def, self._functions, variables, tainted).writes()
            found += [(label, is_sum and is_plain) for label, is_sum in inner.items()]
        return found

    def _is_chosen_by_state(self, name: str) -> bool:
        """Whether a variable has come into a v1 ``cond`` whose predicate depends on the state."""
        while name in self._nodes and _inputs(self._nodes[name]):
            name, *others = _inputs(self._nodes[name])
            if not self._tainted.isdisjoint(others):
                return True
        return False

    def _shifted(self, name: str) -> Optional[Hashable]:
        """The variable whose value this is, plus or minus terms that ignore the state."""
        if name in self._variables or name not in self._nodes:
            return self._variables.get(name)
        op, inputs = self._nodes[name].op, _inputs(self._nodes[name])
        tainted = [each for each in inputs if each in self._tainted]
        is_first = op in ("Identity", "ReadVariableOp", "Sub") and tainted == inputs[:1]
        if is_first or (op in ("Add", "AddV2", "AddN", "BiasAdd") and len(tainted) == 1):
            return self._shifted(tainted[0])
        return None
