"""``MonitoredTrainingSession`` and its hook."""

import inspect
from typing import Any

from hvd_tf._core import job
from hvd_tf._tensorflow.compat import v1
from hvd_tf._tensorflow.ops.reducer import placed_on
from hvd_tf._tensorflow.session.config import session_config
from hvd_tf._tensorflow.training.variables import broadcast_global_variables

_WRITERS = (v1.train.CheckpointSaverHook, v1.train.SummarySaverHook)


class BroadcastGlobalVariablesHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Gives every rank the root's variables, once they are initialized or restored."""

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
    """TensorFlow's, with the same arguments on every rank.

    The root restores, saves and writes summaries. The others start from its variables.
    """
    job.check_root(root_rank)
    create = v1.train.MonitoredTrainingSession
    given = dict(inspect.signature(create).bind(*args, **kwargs).arguments)
    hooks = list(given.get("hooks") or [])
    if job.rank() != root_rank:
        given.update(checkpoint_dir=None, summary_dir=None, chief_only_hooks=None)
        hooks = [hook for hook in hooks if not isinstance(hook, _WRITERS)]
    # The broadcast goes first, since hooks such as StopAtStepHook read the global step.
    hooks.insert(0, BroadcastGlobalVariablesHook(root_rank))
    given.update(is_chief=True, hooks=hooks, config=session_config(given.get("config")))
    return create(**given)
