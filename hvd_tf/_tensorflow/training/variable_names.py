"""Pairs the ranks' variables although Keras has made up different names for them.

Keras numbers layers and optimizers in the order of their creation (`dense_1`), and puts a variable
in the scope of whatever happened to build it (`Adam/m/dense/kernel`, or `m/dense/kernel` after
loading). So a rank that resumes from a file has other names than one that starts afresh.
"""

import re
from typing import Any, List, NamedTuple, Optional, Sequence

from hvd_tf._core import objects
from hvd_tf._core.process_sets import has_peers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys

_AGREED_PATH = "_hvd_tf_path"  # compat.variable_path prefers it to the variable's own name
_NUMBER = re.compile(r"(_\d+)+(?=/|$)")
_OPTIMIZER_SCOPES = re.compile(
    r"^((training|loss_scale_optimizer|(distributed)?"
    r"(sgd|n?adam(w|_w|ax)?|ada(delta|factor|grad)|rms_?prop|ftrl|lion|lamb|muon))(_\d+)*/)+",
    re.IGNORECASE,
)


class _Description(NamedTuple):
    path: str
    kind: str  # dtype and shape


def kind_of(variable: Any) -> str:
    shape = tf.TensorShape(variable.shape)
    dimensions = "[?]" if shape.ndims is None else shape.as_list()
    return f"{tf.as_dtype(variable.dtype).base_dtype.name} {dimensions}"


def agree(variables: Sequence[Any], root_rank: int, process_set: Any, name: str) -> None:
    """A collective. Gives the variables the root's names, if only Keras' own choices differ.

    Lists that differ in anything else keep their names, so that a broadcast refuses them.
    """
    if not has_peers(process_set) or root_rank not in process_set.ranks:
        return
    mine = [_Description(compat.variable_path(each), kind_of(each)) for each in variables]
    everyones = objects.allgather_object(mine, name=name, process_set=process_set)
    roots = everyones[process_set.ranks.index(root_rank)]
    unlike = [each for each in everyones if sorted(each) != sorted(roots)]
    if unlike and all(_correspond(each, roots) for each in unlike):
        for variable, description in zip(variables, roots if mine in unlike else mine):
            vars(compat.backing(variable))[_AGREED_PATH] = description.path


def agreed_path(variable: Any) -> Optional[str]:
    """The root's name for the variable, if the ranks' own names differed."""
    # While Keras 3 builds a model symbolically, a variable has None behind it.
    return getattr(compat.backing(variable), _AGREED_PATH, None)


def _correspond(first: List[_Description], second: List[_Description]) -> bool:
    return len(first) == len(second) and all(
        a.kind == b.kind and _differ_in_scopes_only(a.path, b.path) for a, b in zip(first, second)
    )


def _differ_in_scopes_only(*paths: str) -> bool:
    """Whether one name's words are all in the other, in order. Keras 3 joins scopes with `_`."""
    words = [re.split("[/_]", _OPTIMIZER_SCOPES.sub("", path)) for path in paths]
    shorter, longer = sorted(([w for w in each if not w.isdigit()] for each in words), key=len)
    remaining = iter(longer)
    return all(word in remaining for word in shorter)


def keys_without_optimizer_scopes(variables: Sequence[Any]) -> List[keys.VariableKey]:
    """For a ``tf.function``, where ranks cannot compare names: each may trace at another time."""
    paths = map(compat.variable_path, variables)
    return _keys(
        [p if v.trainable else _OPTIMIZER_SCOPES.sub("", p) for v, p in zip(variables, paths)]
    )


def keys_without_numbers(variables: Sequence[Any]) -> List[keys.VariableKey]:
    """For a Keras model in a v1 graph, which has its gradient ops before any callback runs."""
    return _keys([_NUMBER.sub("", compat.variable_path(each)) for each in variables])


def _keys(paths: Sequence[str]) -> List[keys.VariableKey]:
    """As ``keys.of_variables``."""
    are_unique = len(set(paths)) == len(paths)
    return [keys.VariableKey(x if are_unique else f"variable {i}", x) for i, x in enumerate(paths)]
