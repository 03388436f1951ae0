"""What a monitored session and a Supervisor do for sharded tables."""

import contextlib
import functools
from typing import Any, Callable, Dict, FrozenSet, List, Optional, Sequence

from hvd_tf._core import objects
from hvd_tf._tensorflow.compat import estimator, runs, v1
from hvd_tf._tensorflow.session.effects import Effects
from hvd_tf._tensorflow.tables import lookup, parts
from hvd_tf._tensorflow.tables.saving import saving_tables
from hvd_tf._tensorflow.training.join import wait_for_all


@functools.lru_cache(maxsize=None)
def enable() -> None:
    estimator.rearrange_hooks(_rearranged)


def _rearranged(hooks: Sequence[Any]) -> List[Any]:
    """The savers go last, since a rank that waits in another hook's collective sends no rows."""
    if not parts.in_graph(v1.get_default_graph()):
        return list(hooks)
    savers = [hook for hook in hooks if isinstance(hook, v1.train.CheckpointSaverHook)]
    steps = CollectiveRuns(v1.get_default_graph())
    return [_Ending(steps), *(x for x in hooks if x not in savers), _Saving(steps, savers)]


def saving(session: Any) -> Any:
    """``saving_tables``, if the graph has any."""
    return saving_tables(session) if parts.in_graph(session.graph) else contextlib.nullcontext()


def after_each_step(session: Any, action: Callable[[], None]) -> None:
    steps = CollectiveRuns(session.graph)

    def guard(run: Any, fetches: Any) -> Any:
        def run_and_act(*args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            action()
            return result

        return run_and_act if steps.ops_of(fetches) else run

    runs.guard_runs(session, guard)


class CollectiveRuns:
    """Tells the runs that all ranks take from those that one may take alone."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._communicates: Dict[FrozenSet[Any], bool] = {}
        self.current: Optional[FrozenSet[Any]] = None  # ``ops_of`` the run that a hook is around

    def ops_of(self, fetches: Any) -> Optional[FrozenSet[Any]]:
        """None for a run with no collective."""
        ops = frozenset(runs.fetched_ops(self._graph, fetches))
        if ops not in self._communicates:
            self._communicates[ops] = Effects(self._graph, list(ops), []).communicates
        return ops if self._communicates[ops] else None


class _Ending(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Goes first. A rank whose evaluation has ended still has rows that the others need."""

    def __init__(self, steps: CollectiveRuns) -> None:
        self._steps = steps
        self._latest: FrozenSet[Any] = frozenset()

    def before_run(self, run_context: Any) -> None:
        self._steps.current = self._steps.ops_of(run_context.original_args.fetches)
        self._latest = self._steps.current or self._latest

    def end(self, session: Any) -> None:
        if any(part.is_trained for part in parts.in_graph(session.graph).values()):
            wait_for_all()
        else:
            lookup.serve_until_all_are_done(session, list(self._latest))


class _Saving(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Runs this rank's savers, while the other ranks are ready to send their rows."""

    def __init__(self, steps: CollectiveRuns, savers: Sequence[Any]) -> None:
        self._steps, self._savers = steps, savers
        self._is_needed = False

    def begin(self) -> None:
        for saver in self._savers:
            saver.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._is_needed = any(objects.allgather_object(bool(self._savers), name="<savers>"))
        if self._is_needed:
            with saving_tables(session):
                for saver in self._savers:
                    saver.after_create_session(session, coord)

    def before_run(self, run_context: Any) -> Any:
        if not self._steps.current:
            return None
        requests = [saver.before_run(run_context) for saver in self._savers]
        fetches = [() if x is None or x.fetches is None else x.fetches for x in requests]
        return v1.train.SessionRunArgs(fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._is_needed and self._steps.current:
            with saving_tables(run_context.session):
                for saver, results in zip(self._savers, run_values.results):
                    saver.after_run(run_context, run_values._replace(results=results))

    def end(self, session: Any) -> None:
        if self._is_needed:
            with saving_tables(session):
                for saver in self._savers:
                    saver.end(session)
