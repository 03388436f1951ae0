"""Looks at every function that TensorFlow defines, and prepares those that XLA is to compile.

That includes the functions that it derives for gradients, and those that it loads.
"""

import functools
import itertools
from typing import Any, Dict, List, Optional

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import v1
from hvd_tf._tensorflow.ops import nodes, xla_library, xla_shapes
from hvd_tf._tensorflow.xla import lowering, schedule

_copy_numbers = itertools.count()
_has_lowered = False  # until then, an uncompiled function needs no look


def on_definition(function: Any, is_compiled: bool) -> None:
    global _has_lowered
    if not (is_compiled or _has_lowered):
        return
    callees, definition = _Callees(function), function.definition
    if not is_compiled:
        if not lowering.is_lowered(definition) and callees.order_compiled_calls(definition):
            compat.redefine(function, definition)
    elif callees.ops_in(definition):
        if xla_library.load():
            _has_lowered = True
            callees.lower(definition, function)
        else:
            del definition.attr[compat.MUST_COMPILE]
        compat.redefine(function, definition, callees.copies)


def on_call(function: Any) -> None:
    """XLA hides the iteration of an outer loop, so two that overlap might swap their tensors."""
    if not (_has_lowered and compat.iterations_may_overlap(v1.get_default_graph())):
        return
    ops = _Callees(function).ops_in(function.definition)
    for node in map(nodes.original, filter(nodes.is_stand_in, ops)):
        if "key" in node.attr:
            what = f"the {nodes.kind_of(node.op)} {nodes.key_of(node)[1]!r}"
            raise xla_shapes.refusal(what, "the loop that calls it must be inside a tf.function")


class _Callees:
    """The functions that one function calls, at any depth."""

    def __init__(self, function: Any) -> None:
        self._by_name = compat.callees(function)
        self._ops: Dict[str, List[Any]] = {}
        self._with_token = functools.lru_cache(maxsize=None)(self._copy_with_token)
        self.copies: List[Any] = []

    def ops_in(self, definition: Any) -> List[Any]:
        """Our ops and their stand-ins, in a function and its callees."""
        own = [x for x in definition.node_def if nodes.original(x).op.startswith(nodes.PREFIX)]
        return own + [op for node in definition.node_def for op in self._ops_called_by(node)]

    def _ops_called_by(self, node: Any) -> List[Any]:
        names = [name for name in nodes.callee_names(node) if name in self._by_name]
        for name in set(names).difference(self._ops):
            self._ops[name] = self.ops_in(self._by_name[name].definition)
        return [op for name in names for op in self._ops[name]]

    def _keys_called_by(self, node: Any) -> Optional[List[schedule.Key]]:
        """None if the node calls none of our ops. Queries have no key."""
        ops = list(map(nodes.original, self._ops_called_by(node)))
        return [nodes.key_of(op) for op in ops if "key" in op.attr] if ops else None

    def lower(self, definition: Any, function: Any) -> None:
        if lowering.is_lowered(definition):
            return
        held = {node.name: self._keys_called_by(node) for node in definition.node_def}
        callers = {name: keys for name, keys in held.items() if keys is not None}
        lowering.Lowering(definition, function.graph, self._with_token).run(callers)

    def _copy_with_token(self, name: str, is_returned: bool) -> str:
        """A copy, since uncompiled functions may call the same one."""
        original = self._by_name[name]
        definition = original.definition
        self.lower(definition, original)
        lowering.add_token(definition, is_returned)
        definition.signature.name = f"{name}_hvd_tf_{next(_copy_numbers)}"
        self.copies.append(compat.define_like(original, definition, self.copies))
        return definition.signature.name

    def order_compiled_calls(self, definition: Any) -> bool:
        """A compiled function holds a thread while it waits, so calls of them need one order too.

        Returns whether there are several.
        """
        callers = {
            node.name: self._keys_called_by(node) or []
            for node in definition.node_def
            if any(nodes.is_stand_in(op) for op in self._ops_called_by(node))
        }
        if len(callers) < 2:
            return False
        levels = schedule.levels(definition.node_def, {}, callers)
        order = [node for level in levels for node in level.callers]
        for earlier, later in zip(order, order[1:]):
            if f"^{earlier.name}" not in later.input:
                later.input.append(f"^{earlier.name}")
        return True
