"""Runs Python code after a graph has come past a point so many times.

An op counts, in memory that Python reads whenever a session's run or a function's call returns.
The code thus runs between two steps, on the script's own thread, and adds nothing to the graph.
"""

import collections
import ctypes
import functools
import secrets
import weakref
from typing import Any, Callable, Dict, Iterable, List, Optional, Set

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import runs, tf, v1
from hvd_tf._tensorflow.ops import build, keys, nodes

OP_TYPE = "HvdTfCountdown"
NEVER = 1 << 62  # a count that does not run out
# XLA cannot compile the op. A NoOp with this attribute stands in, and the calls are counted.
_MARKER = "_hvd_tf_countdown"

_remaining: Dict[int, ctypes.c_int64] = {}
_countdowns: "weakref.WeakValueDictionary[int, Countdown]" = weakref.WeakValueDictionary()
_ids_by_function: "weakref.WeakKeyDictionary[Any, Set[int]]" = weakref.WeakKeyDictionary()


class Countdown:
    """Belongs to the v1 graph that is being built, or else to the eager program.

    ``action`` gets the session, or None, and must set ``remaining`` again. The actions that one run
    brings about go by ``order``, so that they can hold collectives.
    """

    def __init__(self, action: Callable[[Any], None], order: Callable[[], Any]) -> None:
        _watch_runs()
        self.action, self.order = action, order
        self.graph = keys.v1_graph()
        self._id = secrets.randbits(63)  # an imported graph must not hold it too
        self.remaining = _remaining[self._id] = ctypes.c_int64(1)
        _countdowns[self._id] = self
        _set_countdown(self._id, self.remaining)
        weakref.finalize(self, _forget, self._id)

    def tick(self, by: int = 1) -> Any:
        """The op that counts. An eager call counts at once, and ``act_if_due`` must follow it."""
        if tf.executing_eagerly():
            self.remaining.value -= by
            return None
        graph = v1.get_default_graph()
        if compat.is_compiled_by_xla(graph):
            return graph.create_op("NoOp", [], [], attrs={_MARKER: v1.AttrValue(i=self._id)})
        return build.ops().hvd_tf_countdown(id=self._id, by=by)

    def act_if_due(self, session: Any = None) -> None:
        if self.remaining.value <= 0:
            self.action(session)


@functools.lru_cache(maxsize=None)
def _shim() -> ctypes.CDLL:
    return ctypes.CDLL(build.shim_path())


def _set_countdown(number: int, remaining: Optional[ctypes.c_int64]) -> None:
    address = None if remaining is None else ctypes.byref(remaining)
    _shim().hvdtf_shim_set_countdown(ctypes.c_int64(number), address)


def _forget(number: int) -> None:
    _set_countdown(number, None)
    del _remaining[number]


@functools.lru_cache(maxsize=None)
def _watch_runs() -> None:
    runs.watch_sessions(_after_run)
    runs.wrap_calls(_watched)


def _due() -> List[int]:
    return [number for number, left in _remaining.copy().items() if left.value <= 0]


def _alive(numbers: Iterable[int]) -> List[Countdown]:
    return [each for each in map(_countdowns.get, numbers) if each is not None]


def _act(numbers: Iterable[int], session: Any) -> None:
    for each in sorted(_alive(numbers), key=lambda each: each.order()):
        each.act_if_due(session)


def _after_run(session: Any, fetched_ops: Callable[[], List[Any]]) -> None:
    due = _due()
    if due:
        # Another thread's run, such as a queue runner's, may return in the middle of the step.
        ours = {each._id for each in _alive(due) if each.graph is session.graph}
        _act(ours and _reached(fetched_ops(), ours), session)


def _watched(method: Any) -> Any:
    @functools.wraps(method)
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        compiled_in = _alive(_ids_in(function)) if runs.is_compiled(function) else []
        if compiled_in and not tf.executing_eagerly():
            with runs.outside_compiled_call():
                ticks = [each.tick() for each in compiled_in]
            with tf.control_dependencies(ticks):
                return method(function, *args, **kwargs)
        result = method(function, *args, **kwargs)
        for each in compiled_in:
            each.tick()
        due = _due()
        if due and tf.executing_eagerly():
            _act(_ids_in(function).intersection(due), None)
        return result

    return call


def _ids_in(function: Any) -> Set[int]:
    if function not in _ids_by_function:
        definition = function.graph.as_graph_def()
        bodies = [definition.node, *(each.node_def for each in definition.library.function)]
        _ids_by_function[function] = {_id_of(node) for body in bodies for node in body} - {0}
    return _ids_by_function[function]


def _id_of(node: Any) -> int:
    """0 for any other op."""
    if node.op == OP_TYPE:
        return node.attr["id"].i
    return node.attr[_MARKER].i if _MARKER in node.attr else 0


def _reached(ops: List[Any], wanted: Set[int]) -> Set[int]:
    """Those of the countdowns that these ops of a v1 graph depend on. The nearest come first."""
    missing, seen, queue = set(wanted), set(ops), collections.deque(ops)
    while queue and missing:
        op = queue.popleft()
        if op.type == OP_TYPE:
            missing.discard(op.get_attr("id"))
        earlier = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - seen
        seen |= earlier
        queue += earlier
    called = [name for op in seen for name in nodes.callee_names(op.node_def)] if missing else []
    bodies = runs.function_bodies(ops[0].graph) if called else {}
    while called:
        for node in bodies.pop(called.pop(), ()):
            missing.discard(_id_of(node))
            called += nodes.callee_names(node)
    return wanted - missing
