"""Remembers whose gradients have been reduced, so that an optimizer does not do it again.

It goes by variable, since scripts clip and scale gradients between the two.
"""

import weakref
from typing import Any, Dict, Optional, Sequence, Tuple

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1

# By the id of a variable: a reference to it, who reduced its gradient, and in which function.
_receipts: Dict[int, Tuple[Any, object, Optional[int]]] = {}
BY_THE_SCRIPT = object()


def issue(sources: Sequence[Any], issuer: object = BY_THE_SCRIPT) -> None:
    for variable in map(compat.backing, filter(compat.is_variable, sources)):
        key = id(variable)
        alive = weakref.ref(variable, lambda _, key=key, kept=_receipts: kept.pop(key, None))  # type: ignore[misc]
        _receipts[key] = alive, issuer, _function()


def stamp(results: Sequence[Any]) -> None:
    """Marks the results of a script's own allreduce, which knows no variable."""
    for result in results:
        result._hvd_tf_is_reduced = True


def redeem(grad: Any, source: Any) -> Optional[object]:
    """Who has reduced this gradient, if anyone."""
    key = id(compat.backing(source))
    if key not in _receipts:
        return BY_THE_SCRIPT if hasattr(grad, "_hvd_tf_is_reduced") else None
    _, issuer, function = _receipts[key]
    # A function that only computes gradients is traced once, and its receipts must last.
    if function in (None, _function()):
        del _receipts[key]
    return issuer


def _function() -> Optional[int]:
    graph = None if tf.executing_eagerly() else compat.outermost_graph(v1.get_default_graph())
    return id(graph) if compat.function_name(graph) else None
