"""Leaves a new elastic worker's broadcasts of variables to its first sync."""

import functools
from typing import Any, Dict, Hashable, Iterable

from hvd_tf._core.elastic import skipped_broadcasts
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import runs


def _names(variables: Iterable[Any]) -> Dict[Hashable, str]:
    return {id(compat.backing(each)): repr(compat.variable_path(each)) for each in variables}


def skips(variables: Iterable[Any]) -> bool:
    """For an eager broadcast."""
    return skipped_broadcasts.is_wanted() and skipped_broadcasts.skips(_names(variables))


def note_synced(variables: Iterable[Any]) -> None:
    if skipped_broadcasts.is_wanted():
        skipped_broadcasts.note_synced(_names(variables))


def watch(op: Any, variables: Iterable[Any]) -> None:
    """For a graph's broadcast. The same op may run again in training, and is then needed."""
    if skipped_broadcasts.is_wanted():
        runs.attachments(op.graph).setdefault(watch, {})[op] = list(variables)
        _intercept_sessions()


@functools.lru_cache(maxsize=None)
def _intercept_sessions() -> None:
    runs.intercept_sessions(_run, on_close=lambda session: None, on_callable=lambda session: None)


def _run(session: Any, run: Any, targets: Any, fetches: Any, feeds: Any) -> Any:
    if fetches or not skipped_broadcasts.is_wanted():
        return run()
    broadcasts = runs.attachments(session.graph).get(watch, {})
    rest = [op for op in targets if not (op in broadcasts and skips(broadcasts[op]))]
    if len(rest) == len(targets):
        return run()
    return run(rest) if rest else []
