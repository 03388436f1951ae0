"""Has all ranks of an Estimator agree on when the root saves, and so on when they evaluate.

After each step, the ranks that still train vote, and the lowest one's clock decides. If others
have joined by then, the voters join too. That wakes those and brings them up to date, so the
root can save and every rank can evaluate. Then they join again.
"""

import pickle
from typing import Any, List, Sequence

from hvd_tf._core import job, objects
from hvd_tf._tensorflow.compat import estimator, v1
from hvd_tf._tensorflow.session import checkpoint_copies, table_hooks
from hvd_tf._tensorflow.session.join_hook import JoinHook
from hvd_tf._tensorflow.session.local_checkpoints import LocalCheckpoints
from hvd_tf._tensorflow.training import replica_set

_NAME = "<Estimator's saves>"


class SavingHook(JoinHook):
    """Goes first among every rank's hooks, in place of the ``CheckpointSaverHook``.

    ``writer`` is that hook on the root, and None elsewhere or if nothing is to be saved. ``others``
    are the script's hooks.
    """

    def __init__(
        self,
        model_dir: str,
        root: int,
        writer: Any,
        listeners: Sequence[Any],
        others: Sequence[Any],
    ) -> None:
        super().__init__()
        self._model_dir, self._root, self._others = model_dir, root, others
        self._writer, self._listeners = writer, list(listeners)
        mine = writer and estimator.period_of(writer), bool(listeners)
        periods, are_listening = zip(*objects.allgather_object(mine, name=_NAME))
        self._timer: Any = periods[root] and v1.train.SecondOrStepTimer(*periods[root])
        self._is_any_listening = any(are_listening)
        if self._is_any_listening and not self._timer:
            raise ValueError(
                "train_and_evaluate and saving_listeners need checkpoints. Give hvd.run_config "
                "save_checkpoints_steps or save_checkpoints_secs."
            )

    def begin(self) -> None:
        super().begin()
        self._local = LocalCheckpoints.of_graph(self._model_dir, self._root)
        if self._writer:
            self._writer.begin()
        for listener in self._listeners:
            listener.begin()
        for evaluator in estimator.evaluators(self._listeners):
            estimator.decide_throttling_by(evaluator, self._roots)
            if job.rank() != self._root:
                estimator.drop_exporters(evaluator)

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._local:
            self._local.after_create_session(session)
        if self._timer:
            self._save(session, coord)

    def after_step(self, run_context: Any) -> None:
        """Follows the ``after_run`` of the other hooks."""
        session = run_context.session
        is_due = self._timer and self._timer.should_trigger_for_step(self._step(session))
        # Any other request to stop is the end of one rank's work, as when its `steps` are done.
        stops = run_context.stop_requested and estimator.has_stopped_early(self._others, session)
        mine = pickle.dumps((bool(is_due), stops))
        parts = objects.gather_bytes(mine, "<Estimator's step>", needs_everyone=False)
        are_due, stopping = zip(*map(pickle.loads, parts))
        if are_due[0] and len(parts) < job.size():
            self._meet(session, is_training=True)
        if (are_due[0] and self._save(session)) or any(stopping):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        while self._meet(session, is_training=False):
            self._save(session, is_waiting=True)
        if self._timer:
            step = self._roots(self._step(session))
            if step != self._timer.last_triggered_step():
                self._save(session)
            if self._writer:
                self._writer.end(session)
            for listener in self._listeners:
                listener.end(session, step)
        checkpoint_copies.share(self._model_dir, self._root)

    def _meet(self, session: Any, is_training: bool) -> bool:
        """Joins. Returns whether any rank has more to train."""
        super().end(session)
        return any(objects.allgather_object(is_training, name=_NAME))

    def _save(self, session: Any, coord: Any = None, is_waiting: bool = False) -> bool:
        """``coord`` marks a session's first save. Returns whether a listener asks to stop."""
        replica_set.finish_rounds(session)
        # The root goes on from here only when every rank has restored, or ended its evaluation.
        step = self._roots(self._step(session))
        for listener in self._listeners:
            listener.before_save(session, step)
        verdicts: List[Any] = []
        if self._local:
            self._local.save(session)
        with table_hooks.saving(session):
            if self._writer and coord:
                self._writer.after_create_session(session, coord)  # which writes the graph too
            elif self._writer:
                verdicts.append(estimator.save(self._writer, session, step))
        if self._is_any_listening:
            checkpoint_copies.share(self._model_dir, self._root)
        verdicts += [listener.after_save(session, step) for listener in self._listeners]
        if is_waiting:  # only the root may see the evaluations that its hooks go by
            verdicts.append(estimator.would_stop_early(self._others))
        stops = any(objects.allgather_object(any(verdicts), name=_NAME))
        # The period starts now, so that slow saves and evaluations leave time for training.
        self._timer.update_last_triggered_step(step)
        return stops

    def _step(self, session: Any) -> int:
        return int(session.run(self._global_step))

    def _roots(self, value: Any) -> Any:
        return objects.broadcast_object(value, self._root, name=_NAME)


class AfterStepHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Goes last, so that the vote knows what the other hooks have asked for."""

    def __init__(self, saving: SavingHook) -> None:
        self._saving = saving

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._saving.after_step(run_context)
