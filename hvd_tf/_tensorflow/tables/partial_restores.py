"""Keeps lookups from the rows of a table that only some ranks have restored.

A rank restores alone, and no broadcast need follow, so the others learn of it at a lookup.
"""

import functools
from typing import Any, Iterable, Sequence, Set

import numpy as np

from hvd_tf._core import objects, reductions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import runs, tf, v1
from hvd_tf._tensorflow.ops import call_site
from hvd_tf._tensorflow.ops.countdown import NEVER, Countdown
from hvd_tf._tensorflow.tables import parts, restoring
from hvd_tf._tensorflow.tables.parts import Part

_LOOKED_UP = "tables that a function looks up"


def complete_before_lookup(tables: Iterable[Part]) -> None:
    """Gives every rank its rows of eager tables: now, or before each call of this function."""
    if tf.executing_eagerly():
        return _complete(sorted(set(tables), key=lambda part: part.key))
    _watch_calls()
    graph = v1.get_default_graph()
    while compat.function_name(graph):
        _looked_up_in(graph).update(tables)
        graph = graph.outer_graph


def _looked_up_in(graph: Any) -> Set[Part]:
    return runs.attachments(graph).setdefault(_LOOKED_UP, set())


@functools.lru_cache(maxsize=None)
def _watch_calls() -> None:
    def watched(method: Any) -> Any:
        @functools.wraps(method)
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            tables = _looked_up_in(function.graph)
            if tables:
                complete_before_lookup(tables)
            return method(function, *args, **kwargs)

        return call

    runs.wrap_calls(watched)


def _name(tables: Sequence[Part]) -> str:
    return f"restores before a lookup in {parts.title(tables)}"


def _complete(tables: Sequence[Part]) -> None:
    """Usually no rank has restored, which one small sum tells."""
    name, has_restored = _name(tables), any(x.is_newly_restored for x in tables)
    if objects.reduce_scalar(np.int32(has_restored), reductions.Sum, name, call_site.here()):
        restoring.complete(tables, f"sources of the {name}")


def check_after_first_run(tables: Sequence[Part]) -> Any:
    """An op for a v1 graph's lookup. Its run raises unless all ranks or none have restored.

    The ranks cannot meet before a run, which may end without its lookups on a rank with no input.
    """

    def act(session: Any) -> None:
        countdown.remaining.value = 1
        restoring.check(tables, session, has_trained=False, name=_name(tables))
        countdown.remaining.value = NEVER

    # After the catching up of a broadcast in the same run, and before the replica checks.
    countdown = Countdown(act, lambda: ([-1, 0], [part.key for part in tables]))
    tables[0].attachments[countdown] = None  # which keeps it alive
    return countdown.tick()
