"""Refuses a session's run that holds two unordered calls of one ``tf.function`` with collectives.

Both calls have the function's keys, so ranks that start them in different orders would pair one
call's tensors with the other's. Inside another ``tf.function``, calls are in program order.
"""

import functools
import itertools
from typing import Any, Callable, Dict, Iterable, List, Set, Tuple

from hvd_tf._tensorflow.compat import runs
from hvd_tf._tensorflow.ops import nodes

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def watch(graph: Any) -> None:
    """For a v1 graph in one of whose functions a collective is being built."""
    _watch_sessions()
    runs.attachments(graph).setdefault(__name__, set())  # the fetches that have been checked


@functools.lru_cache(maxsize=None)
def _watch_sessions() -> None:
    runs.watch_sessions(_after_run)


def _after_run(session: Any, fetched_ops: Callable[[], List[Any]]) -> None:
    checked = runs.attachments(session.graph).get(__name__)
    if checked is not None:
        fetched = frozenset(fetched_ops())
        if fetched not in checked:
            _check(session.graph, fetched)
            checked.add(fetched)


def _check(graph: Any, fetched: Iterable[Any]) -> None:
    calls = [op for op in nodes.with_earlier(fetched) if op.type in _CALLS]
    calls.sort(key=lambda op: op.name)
    bodies = runs.function_bodies(graph) if len(calls) > 1 else {}
    keys_of = functools.lru_cache(maxsize=None)(lambda name: _keys_in(name, bodies))
    keys = {call: keys_of(call.get_attr("f").name) for call in calls}
    earlier = {call: nodes.with_earlier([call]) for call in calls if keys[call]}
    for first, second in itertools.combinations(earlier, 2):
        shared = keys[first] & keys[second]
        is_ordered = first in earlier[second] or second in earlier[first]
        # Calls in different branches may never run together.
        if shared and not is_ordered and runs.are_in_one_branch(first, second):
            raise ValueError(
                f"The calls {first.name!r} and {second.name!r} both run the collective "
                f"{min(shared)[1]!r}, in no fixed order, so the ranks may have paired them "
                "wrongly. Order them with tf.control_dependencies, or make both in one tf.function."
            )


def _keys_in(function: str, bodies: Dict[str, Any]) -> Set[Tuple[int, str]]:
    found, unread, stack = set(), dict(bodies), [function]
    while stack:
        for node in map(nodes.original, unread.pop(stack.pop(), ())):
            if node.op.startswith(nodes.PREFIX) and "key" in node.attr:
                found.add(nodes.key_of(node))
            stack += nodes.callee_names(node)
    return found
