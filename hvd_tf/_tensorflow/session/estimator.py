"""The ``RunConfig`` for an Estimator that runs on every rank."""

import inspect
from typing import Any

from hvd_tf._core import job
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import v1
from hvd_tf._tensorflow.session.config import session_config


def run_config(*args: Any, root_rank: int = 0, **kwargs: Any) -> Any:
    """Returns a ``tf.estimator.RunConfig`` with the GPU pinned, under which only the root writes.

    Args:
        *args, **kwargs: Those of ``RunConfig``, the same on every rank.
        root_rank: The rank that restores and writes.

    Raises:
        ValueError: ``root_rank`` is out of range, or ``init`` has not been called.
        ImportError: This TensorFlow has no Estimator.

    Example::

        estimator = tf.estimator.Estimator(model_fn, config=hvd.run_config(model_dir="out"))
        estimator.train(input_fn, hooks=[hvd.BroadcastGlobalVariablesHook(0)])
    """
    job.check_root(root_rank)
    create = compat.estimator_module().RunConfig
    given = dict(inspect.signature(create).bind(*args, **kwargs).arguments)
    # Estimator turns soft placement on only when it is given no config.
    default = v1.ConfigProto(allow_soft_placement=True)
    given["session_config"] = session_config(given.get("session_config") or default)
    config = create(**given)
    if job.rank() == root_rank:
        return config
    # The other ranks keep model_dir, to see from it that training has already reached max_steps.
    return config.replace(
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        save_summary_steps=None,
        log_step_count_steps=None,
    )
