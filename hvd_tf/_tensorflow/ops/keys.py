"""The keys by which ranks match their ops.

TensorFlow's op names will not do: they shift when one rank builds an extra summary.
"""

import collections
import re
import weakref
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1

_counts: "weakref.WeakKeyDictionary[Any, collections.Counter]" = weakref.WeakKeyDictionary()
_model_names: "weakref.WeakKeyDictionary[Any, Dict[int, Set[str]]]" = weakref.WeakKeyDictionary()


class Exact(str):
    """A base that is the whole key, for ops that must pair in any graph, loop or eager call."""


def base(kind: str, name: Optional[str], tensors: Sequence[Any], ignore_name_scope: bool) -> str:
    """What a user's call is known by. It is empty for eager calls that pair up in call order."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}.")
    if tf.executing_eagerly():
        return name or ""
    graph = v1.get_default_graph()
    if name and ignore_name_scope:
        return name.rpartition("/")[2]
    if name:
        # The numbers that TensorFlow appends to a repeated scope shift just as op names do.
        scope = re.sub(r"_\d+(?=/|$)", "", graph.get_name_scope() or "")
        return f"{scope}/{name}" if scope else name
    # A function that was traced on its own counts from one, and may later run inside another.
    function = compat.function_name(compat.outermost_graph(graph))
    if tensors and compat.is_variable(tensors[0]) and not function:
        return f"{kind} of {compat.variable_path(tensors[0])}"
    return f"<unnamed {kind} in {function}>" if function else f"<unnamed {kind}>"


def is_by_order(key: str) -> bool:
    """Whether only its place among the unnamed calls identifies a call that the user made."""
    return bool(re.fullmatch(r"<unnamed .*>( #\d+)?", key))


def numbered(base: str, set_id: int, direction: Any = None) -> str:
    """Tells an op from the earlier ones of the same base in this graph or outermost function."""
    counts = _counts.setdefault(
        compat.outermost_graph(v1.get_default_graph()), collections.Counter()
    )
    counts[base, set_id, direction] += 1
    count = counts[base, set_id, direction]
    # A base that looks numbered gets a number too, so that no two bases give one key.
    is_plain = count == 1 and not re.search(r" [#@]\d+$| in iteration \d+$", base)
    return base if is_plain else f"{base} #{count}"


def name_model(name: Optional[str], set_id: int) -> str:
    """The prefix of an optimizer's keys. In a v1 graph, it also becomes ``model_prefix``."""
    graph = v1_graph()
    if name and graph is not None:
        _model_names.setdefault(graph, {}).setdefault(set_id, set()).add(name)
    return f"{name}/" if name else ""


def model_prefix(set_id: int) -> str:
    """The prefix for collectives on a model's variables, which take no name of their own.

    It is the name of this v1 graph's optimizer, so that one name separates a whole model.
    """
    graph = v1_graph()
    names = None if graph is None else _model_names.get(graph, {}).get(set_id)
    return f"{min(names)}/" if names else ""


def v1_graph() -> Any:
    """The v1 graph being built, or None in an eager program and its functions."""
    graph = None if tf.executing_eagerly() else compat.outermost_graph(v1.get_default_graph())
    return None if compat.function_name(graph) else graph


class VariableKey(NamedTuple):
    base: str
    path: str  # the ranks check it, since a position alone could match the wrong variable


def of_positions(count: int) -> List[VariableKey]:
    return [VariableKey(f"variable {i}", "") for i in range(count)]


def of_variables(variables: Sequence[Any]) -> List[VariableKey]:
    """By name where names are unique, so that build order is free, and otherwise by position."""
    paths = [compat.variable_path(variable) for variable in variables]
    if len(set(paths)) == len(paths):
        return [VariableKey(path, path) for path in paths]
    return [VariableKey(f"variable {i}", path) for i, path in enumerate(paths)]
