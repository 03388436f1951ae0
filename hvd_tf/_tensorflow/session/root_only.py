"""Lets a writer follow rank 0 through the resets of an elastic job."""

from typing import Any

from hvd_tf._core import job
from hvd_tf._tensorflow.compat import v1

WRITERS = (v1.train.CheckpointSaverHook, v1.train.SummarySaverHook)


def has_rank(rank: int) -> bool:
    """False during a reset, which another thread may be in."""
    try:
        return job.rank() == rank
    except ValueError:
        return False


class RootOnlyHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Runs another hook for as long as this worker has the root's rank."""

    def __init__(self, hook: Any, root_rank: int) -> None:
        self._hook, self._root_rank = hook, root_rank
        # A writer's `begin` makes its files, which most workers never need.
        self._begins_late = type(hook) in WRITERS
        self._is_started = self._is_running = False

    def begin(self) -> None:
        if not self._begins_late:
            self._hook.begin()
        elif v1.train.get_global_step() is not None:
            v1.train.StepCounterHook().begin()  # makes the one op that the writers need

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._session, self._coord = session, coord

    def _is_due(self) -> bool:
        is_root = has_rank(self._root_rank)
        if is_root and not self._is_started:
            self._is_started = True
            with self._session.graph.as_default():
                if self._begins_late:
                    self._hook.begin()
                self._hook.after_create_session(self._session, self._coord)
        return is_root

    def before_run(self, run_context: Any) -> Any:
        self._is_running = self._is_due()
        return self._hook.before_run(run_context) if self._is_running else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._is_running:
            self._hook.after_run(run_context, run_values)

    def end(self, session: Any) -> None:
        if self._is_due():
            self._hook.end(session)
