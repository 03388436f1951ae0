"""``MonitoredTrainingSession`` and its hook."""

import inspect
from typing import Any, Dict, List, Tuple

from hvd_tf._core import job
from hvd_tf._tensorflow.compat import v1
from hvd_tf._tensorflow.ops.reducer import placed_on
from hvd_tf._tensorflow.session.config import session_config
from hvd_tf._tensorflow.session.local_checkpoints import LocalCheckpoints
from hvd_tf._tensorflow.session.root_only import WRITERS, RootOnlyHook
from hvd_tf._tensorflow.training.variables import broadcast_global_variables


class BroadcastGlobalVariablesHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Gives every rank the root's variables, once they are initialized or restored.

    Args:
        root_rank: The rank whose values are kept.
        device: A ``tf.device`` for the broadcast.

    Raises:
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on the variables.

    Example::

        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        session = tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks)
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not v1.get_default_graph():
            with placed_on(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


def MonitoredTrainingSession(*args: Any, root_rank: int = 0, **kwargs: Any) -> Any:
    """TensorFlow's ``MonitoredTrainingSession``, for a job of several ranks.

    The root restores, saves and writes summaries. The others start from its variables.

    Args:
        *args, **kwargs: Those of TensorFlow's function, the same on every rank.
        root_rank: The rank that restores and writes.

    Raises:
        ValueError: ``root_rank`` is out of range, or ``init`` has not been called.
        tf.errors.FailedPreconditionError: On every rank, if the ranks disagree on the variables.

    Example::

        with hvd.MonitoredTrainingSession(checkpoint_dir="out") as session:
            while not session.should_stop():
                session.run(train_op)
    """
    job.check_root(root_rank)
    create = v1.train.MonitoredTrainingSession
    given = dict(inspect.signature(create).bind(*args, **kwargs).arguments)
    hooks = list(given.get("hooks") or [])
    if job.rank() != root_rank:
        spares = _roots_hooks(given, hooks) if job.current().is_elastic else []
        hooks = _local_hooks(given, root_rank) + [x for x in hooks if not isinstance(x, WRITERS)]
        hooks += [RootOnlyHook(each, root_rank) for each in spares]
        given.update(checkpoint_dir=None, summary_dir=None, chief_only_hooks=None)
    # The broadcast goes first, since hooks such as StopAtStepHook read the global step.
    hooks.insert(0, BroadcastGlobalVariablesHook(root_rank))
    given.update(is_chief=True, hooks=hooks, config=session_config(given.get("config")))
    return create(**given)


def _save_period(given: Dict[str, Any]) -> Tuple[Any, Any]:
    """In seconds, or else in steps."""
    secs = given.get("save_checkpoint_secs", None if "save_checkpoint_steps" in given else 600)
    return secs, given.get("save_checkpoint_steps")


def _roots_hooks(given: Dict[str, Any], hooks: List[Any]) -> List[Any]:
    """Those that only the root has, for a worker that may get its rank."""
    found = [*(given.get("chief_only_hooks") or []), *(x for x in hooks if isinstance(x, WRITERS))]
    scaffold = given["scaffold"] = given.get("scaffold") or v1.train.Scaffold()
    folder, (secs, steps) = given.get("checkpoint_dir"), _save_period(given)
    if folder and (secs or steps):
        found.append(v1.train.CheckpointSaverHook(folder, secs, steps, scaffold=scaffold))
    folder, secs = given.get("summary_dir") or folder, given.get("save_summaries_secs")
    steps = given.get("save_summaries_steps", None if "save_summaries_secs" in given else 100)
    if folder and (secs or steps):
        found.append(v1.train.SummarySaverHook(steps, secs, folder, scaffold=scaffold))
    return found


def _local_hooks(given: Dict[str, Any], root_rank: int) -> List[Any]:
    """They restore this rank's local variables, and save them as often as the root saves."""
    local = LocalCheckpoints.of_graph(given.get("checkpoint_dir"), root_rank)
    if local is None:
        return []
    secs, steps = _save_period(given)
    if not (secs or steps):
        return [local]
    return [local, v1.train.CheckpointSaverHook(local.folder, secs, steps, local.saver)]
