"""``tf.train.Supervisor`` for a job of several ranks."""

import inspect
import math
import os
import sys
import time
from typing import Any, Dict, Sequence

from hvd_tf._core import job, objects
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import dependencies
from hvd_tf._tensorflow.session import table_hooks
from hvd_tf._tensorflow.session.config import session_config
from hvd_tf._tensorflow.session.join_hook import JoinHook
from hvd_tf._tensorflow.session.local_checkpoints import LocalCheckpoints
from hvd_tf._tensorflow.session.root_only import has_rank
from hvd_tf._tensorflow.session.steps import Steps
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training.variables import broadcast_global_variables


class Supervisor(compat.Supervisor):
    """TensorFlow's ``Supervisor``, for a job of several ranks.

    The root is the chief: it restores, saves and writes summaries. The others initialize afresh and
    then take its variables. A checkpoint is saved between two steps.

    Args:
        *args, **kwargs: Those of TensorFlow's class, the same on every rank.
        root_rank: The rank that restores and writes.
        hooks: May hold a ``JoinHook``. Then ``stop`` joins, and the root saves once more.

    Raises:
        TypeError: ``hooks`` holds any other hook.
        ValueError: ``root_rank`` is out of range, or a summary depends on a collective.

    Example::

        with hvd.Supervisor(logdir="out").managed_session() as session:
            session.run(train_op)
    """

    def __init__(
        self, *args: Any, root_rank: int = 0, hooks: Sequence[Any] = (), **kwargs: Any
    ) -> None:
        job.check_root(root_rank)
        for hook in hooks:
            if not isinstance(hook, JoinHook):
                raise TypeError(f"Supervisor takes no hook but hvd.JoinHook, not {hook!r}.")
        self._join_hook = hooks[0] if hooks else None
        self._session_to_join: Any = None
        bound = inspect.signature(super().__init__).bind(*args, **kwargs)
        bound.apply_defaults()
        given: Dict[str, Any] = dict(bound.arguments, is_chief=job.rank() == root_rank)
        graph = given["graph"] or v1.get_default_graph()
        with graph.as_default():  # now, because TensorFlow's constructor finalizes the graph
            broadcast = broadcast_global_variables(root_rank)
            # A script that only ever restores has no init_op, but the other ranks need one.
            fallback_init = v1.global_variables_initializer() if given["init_op"] is None else None
            if self._join_hook:
                self._join_hook.begin()
            self._local = LocalCheckpoints.of_graph(given["logdir"], root_rank)
        self._has_tables = bool(parts.in_graph(graph))
        # In an elastic job, this worker saves there while it has the root's rank.
        self._root_rank, self._spare_path = root_rank, None
        if job.current().is_elastic and given["logdir"] and not given["is_chief"]:
            self._spare_path = os.path.join(given["logdir"], given["checkpoint_basename"])
        has_files = given["is_chief"] or self._local or self._spare_path
        self._secs_between_saves = given["save_model_secs"] if has_files else None
        super().__init__(**{**given, "save_model_secs": 0})  # its thread would save during a step

        has_writer = given["summary_writer"] is not None
        if job.size() > 1 and given["logdir"] and given["save_summaries_secs"] and has_writer:
            _refuse_collective_summaries(self.summary_op)
        fresh_start = dict(
            init_op=fallback_init or self.init_op,
            init_feed_dict=self.init_feed_dict,
            init_fn=given["init_fn"],
        )
        self._wrap_session_manager(
            lambda inner: _SessionManager(inner, broadcast, fresh_start, self._local)
        )

    @property
    def save_model_secs(self) -> Any:
        return self._secs_between_saves

    def prepare_or_wait_for_session(self, *args: Any, **kwargs: Any) -> Any:
        session = super().prepare_or_wait_for_session(*args, **kwargs)
        self._session_to_join = session if self._join_hook else None
        if self._has_tables:
            self._save_with_tables(session)
        elif not self.is_chief and self._saves():  # TensorFlow starts services only on the chief
            self.loop(None, self._save_and_wait, (session, Steps(session)))
        return session

    def stop(self, *args: Any, **kwargs: Any) -> None:
        session, self._session_to_join = self._session_to_join, None
        # After an interrupt or an error, a join would hold this rank until the others are done.
        has_failed = sys.exc_info()[0] not in (None, tf.errors.OutOfRangeError, StopIteration)
        super().stop(*args, **kwargs)  # raises the error that `request_stop` was given
        if self._join_hook and session and not has_failed:
            self._join_hook.end(session)
            with table_hooks.saving(session):
                if self._saves():
                    self._save(session)
            objects.allgather_object(None, name="<Supervisor's last save>")

    def start_standard_services(self, sess: Any) -> Any:
        if not self.is_chief:
            return []
        threads = super().start_standard_services(sess)
        if self._saves() and not self._has_tables:
            threads.append(self.loop(None, self._save_and_wait, (sess, Steps(sess))))
        return threads

    def _save_with_tables(self, session: Any) -> None:
        """On the script's own thread, since the other ranks must send their rows of that step."""
        saved_at = -math.inf

        def save_if_due() -> None:
            nonlocal saved_at
            with table_hooks.saving(session):
                if self._saves() and time.monotonic() >= saved_at + self.save_model_secs:
                    self._log(self._save(session))
                    saved_at = time.monotonic()

        if any(objects.allgather_object(self._saves(), name="<Supervisor's savers>")):
            save_if_due()
            table_hooks.after_each_step(session, save_if_due)

    def _saves(self) -> bool:
        path = self.save_path or self._spare_path
        return bool(self.save_model_secs and (self._local or (path and self.saver)))

    def _save(self, sess: Any) -> Any:
        if self._local:
            self._local.save(sess)
        if not (self.is_chief or (self._spare_path and has_rank(self._root_rank))):
            return None
        step = None if self.global_step is None else int(sess.run(self.global_step))
        self.saver.save(sess, self.save_path or self._spare_path, step)
        return step

    def _save_and_wait(self, sess: Any, steps: Steps) -> None:
        """The period starts when a save ends, so that slow saves leave time for training."""
        with steps.paused():
            step = self._save(sess)
        self._log(step)
        self.coord.wait_for_stop(self.save_model_secs)

    def _log(self, saved_step: Any) -> None:
        if self.summary_writer and saved_step is not None:
            log = v1.SessionLog(status=v1.SessionLog.CHECKPOINT, checkpoint_path=self.save_path)
            self.summary_writer.add_session_log(log, saved_step)

    def summary_computed(self, sess: Any, summary: Any, global_step: Any = None) -> None:
        if self.is_chief:
            super().summary_computed(sess, summary, global_step)


class _SessionManager:
    """Broadcasts after initializing or restoring, before any service or queue runner starts."""

    def __init__(self, inner: Any, broadcast: Any, fresh_start: Dict[str, Any], local: Any) -> None:
        self._inner, self._local = inner, local
        self._broadcast = broadcast
        self._fresh_start = fresh_start

    def prepare_session(self, master: str, config: Any = None, **options: Any) -> Any:
        session = self._inner.prepare_session(master, config=session_config(config), **options)
        session.run(self._broadcast)
        if self._local:
            self._local.after_create_session(session)
        return session

    def wait_for_session(self, master: str, config: Any = None, max_wait_secs: Any = None) -> Any:
        return self.prepare_session(master, config, **self._fresh_start)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _refuse_collective_summaries(summary_op: Any) -> None:
    key = summary_op is not None and dependencies.first_collective(summary_op.op)
    if not key:
        return
    parts = summary_op.op.inputs if summary_op.op.type == "MergeSummary" else []
    for part in parts:
        _refuse_collective_summaries(part)
    raise ValueError(
        f"The summary {summary_op.op.name!r} depends on the collective {key!r}. Supervisor's "
        "summary thread runs on the root alone, so it would stall the job. Pass summary_op=None, "
        "fetch the summary with the training step on every rank, and call summary_computed()."
    )
