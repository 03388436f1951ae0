"""Lets another thread save a session's variables between two steps."""

import contextlib
import threading
from typing import Any, Dict, FrozenSet, Iterator, Optional

from hvd_tf._tensorflow.compat import runs, v1
from hvd_tf._tensorflow.ops import nodes
from hvd_tf._tensorflow.session.effects import READS


class Steps:
    """Watches a session. A step is a run that may write to a global variable."""

    def __init__(self, session: Any) -> None:
        self._graph = session.graph
        variables = self._graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        users = {op for variable in variables for op in variable.op.outputs[0].consumers()}
        self._writers = {op for op in users if op.type not in READS}
        self._is_step: Dict[FrozenSet[Any], bool] = {}  # by the ops that a run fetches
        self._changed = threading.Condition()
        self._inside: Dict[int, int] = {}  # by thread: how many runs deep it is in a step
        self._pausing: Optional[int] = None  # the thread that holds the steps back
        runs.guard_runs(session, self._guarded)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the steps that have begun, and holds back other threads' next ones."""
        with self._changed:
            self._pausing = threading.get_ident()
            self._changed.wait_for(lambda: not self._inside)
        try:
            yield
        finally:
            with self._changed:
                self._pausing = None
                self._changed.notify_all()

    def _guarded(self, run: Any, fetches: Any) -> Any:
        ops = frozenset(runs.fetched_ops(self._graph, fetches))
        if ops not in self._is_step:
            self._is_step[ops] = self._writes(ops)
        return self._step()(run) if self._is_step[ops] else run

    def _writes(self, ops: FrozenSet[Any]) -> bool:
        # An input thread waits for steps to empty its queue, so no save may wait for that thread.
        if all(op.type.startswith("QueueEnqueue") for op in ops):
            return False
        return not self._writers.isdisjoint(nodes.with_earlier(ops))

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(
                lambda: self._pausing in (None, thread) or thread in self._inside
            )
            self._inside[thread] = self._inside.get(thread, 0) + 1
        try:
            yield
        finally:
            with self._changed:
                self._inside[thread] -= 1
                if not self._inside[thread]:
                    del self._inside[thread]
                    self._changed.notify_all()
