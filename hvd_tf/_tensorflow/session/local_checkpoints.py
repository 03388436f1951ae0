"""Saves and restores the variables of ``register_local_var``, which the root's checkpoints lack."""

import os
from typing import Any, Optional

from hvd_tf._core import job
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.training import replica_set


class LocalCheckpoints(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Those of a rank other than the root. As a hook it restores, and follows the broadcast."""

    def __init__(self, folder: str, variables: Any) -> None:
        self.folder = folder
        self.saver = v1.train.Saver(variables, save_relative_paths=True)
        self._global_step = v1.train.get_global_step()

    @classmethod
    def of_graph(cls, checkpoint_dir: Any, root_rank: int) -> Optional["LocalCheckpoints"]:
        """None if this rank has nothing to save."""
        if not checkpoint_dir or job.rank() == root_rank:
            return None
        ids = replica_set.local_state(v1.get_default_graph(), v1.global_variables())
        variables = [each for each in v1.global_variables() if id(each) in ids]
        return cls(_folder(checkpoint_dir), variables) if variables else None

    def after_create_session(self, session: Any, coord: Any = None) -> None:
        state = tf.train.get_checkpoint_state(self.folder)
        paths = list(state.all_model_checkpoint_paths) if state else []
        self.saver.recover_last_checkpoints(paths)
        step = self._step(session)
        if paths and step is None:
            self.saver.restore(session, paths[-1])
        elif paths and step:  # at step 0 the root has started afresh
            nearest = min(paths, key=lambda path: abs(int(path.rpartition("-")[2]) - step))
            self.saver.restore(session, nearest)

    def save(self, session: Any) -> None:
        tf.io.gfile.makedirs(self.folder)
        path = os.path.join(self.folder, "model.ckpt")
        self.saver.save(session, path, self._step(session), write_meta_graph=False)

    def _step(self, session: Any) -> Optional[int]:
        return None if self._global_step is None else int(session.run(self._global_step))


class RestoringHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """For a graph with no optimizer, where only the saved names show which variables are local."""

    def __init__(self, checkpoint_dir: str) -> None:
        self._folder = _folder(checkpoint_dir)

    def begin(self) -> None:
        latest = tf.train.latest_checkpoint(self._folder)
        names = dict(tf.train.list_variables(latest)) if latest else {}
        variables = [each for each in v1.global_variables() if each.op.name in names]
        self._local = LocalCheckpoints(self._folder, variables) if variables else None

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._local:
            self._local.after_create_session(session)


def _folder(checkpoint_dir: Any) -> str:
    return os.path.join(checkpoint_dir, f"rank_{job.rank()}")
