"""Chooses one order for a function's collectives, which is the same on every rank.

A custom call blocks its thread, and XLA would run independent calls in an order of its own on each
rank. So the order is fixed here, from what the ranks have in common: keys, and how collectives
depend on each other. A collective's *level* is the longest chain of collectives before it. All
collectives of a level form one *stage*, which submits them together, so their order is free.
"""

from typing import Any, Dict, Iterator, List, NamedTuple, Sequence, Tuple

from hvd_tf._tensorflow.ops import keys, nodes

Key = Tuple[int, str]  # a process set and a key


class Level(NamedTuple):
    stage: List[Any]
    callers: List[Any]  # loops, conditionals and calls that hold collectives. They follow in turn


def levels(
    body: Sequence[Any], collectives: Dict[str, Key], callers: Dict[str, List[Key]]
) -> List[Level]:
    """``collectives`` and ``callers`` give the keys of such nodes, by the node's name."""
    result: Dict[int, Level] = {}
    next_level: Dict[str, int] = {}  # for a collective that depends on this node
    # Unnamed calls are traced in one order on all ranks. Keeping it frees them from having the same
    # dependencies too, as when only the root of a broadcast computes its input.
    after_unnamed: Dict[int, int] = {}  # by process set
    for node in _inputs_first(body):
        level = max((next_level.get(name, 0) for name in _sources(node)), default=0)
        is_caller = node.name in callers
        if is_caller or node.name in collectives:
            held = callers[node.name] if is_caller else [collectives[node.name]]
            sets = {set_id for set_id, key in held if keys.is_by_order(key)}
            level = max([level, *(after_unnamed.get(set_id, 0) for set_id in sets)])
            after_unnamed.update(dict.fromkeys(sets, level + is_caller))
            members = result.setdefault(level, Level([], []))
            (members.callers if is_caller else members.stage).append(node)
            level += 1
        next_level[node.name] = level
    for members in result.values():
        members.callers.sort(key=lambda node: min(callers[node.name], default=(0, "")))
    return [result[level] for level in sorted(result)]


def _sources(node: Any) -> List[str]:
    """Control inputs count, since they order the reads and writes of variables."""
    return list(map(nodes.source_of, node.input))


def _inputs_first(body: Sequence[Any]) -> Iterator[Any]:
    """The nodes in their own order, except that each follows its inputs."""
    unseen = {node.name: node for node in body}
    stack: List[Tuple[Any, Iterator[str]]] = [(None, iter(list(unseen)))]
    while stack:
        node, sources = stack[-1]
        source = next((unseen.pop(name) for name in sources if name in unseen), None)
        if source is not None:
            stack.append((source, iter(_sources(source))))
        elif stack.pop()[0] is not None:
            yield node
