"""The ``RunConfig`` for an Estimator that runs on every rank, and what it changes in Estimator."""

import functools
import inspect
import os
import secrets
from typing import Any, Optional, Sequence

from hvd_tf._core import job
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import estimator as private
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.session import checkpoint_copies, estimator_tables
from hvd_tf._tensorflow.session.config import session_config
from hvd_tf._tensorflow.session.join_hook import JoinHook
from hvd_tf._tensorflow.session.local_checkpoints import RestoringHook
from hvd_tf._tensorflow.session.monitored import BroadcastGlobalVariablesHook
from hvd_tf._tensorflow.session.saving import AfterStepHook, SavingHook

_ROOT = "_hvd_tf_root_rank"  # an attribute of the config, which Estimator's deep copies keep


def run_config(*args: Any, root_rank: int = 0, **kwargs: Any) -> Any:
    """Returns a ``tf.estimator.RunConfig`` with the GPU pinned, under which only the root writes.

    Every rank calls ``train`` or ``train_and_evaluate``. A rank whose input ends waits for the
    others, and each returns with the root's last checkpoint, even if they share no disk.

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
    _wrap_estimator()
    setattr(config, _ROOT, root_rank)
    if job.rank() == root_rank:
        return config
    return config.replace(
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        save_summary_steps=None,
        log_step_count_steps=None,
    )


def root_of(estimator: Any) -> Optional[int]:
    """None if the Estimator has another config, or no peers."""
    has_peers = job.is_initialized() and job.size() > 1
    return vars(private.config_of(estimator)).get(_ROOT) if has_peers else None


def _is_follower(estimator: Any) -> bool:
    root = root_of(estimator)
    return root is not None and root != job.rank()


@functools.lru_cache(maxsize=None)
def _wrap_estimator() -> None:
    private.redirect_model_dir(_model_dir)
    private.wrap_method("train", _train)
    private.wrap_training(_train_graph)
    private.wrap_evaluation(_evaluate_graph)
    private.wrap_method("predict", _predict)
    private.wrap_export(_export)
    estimator_tables.enable()


def _model_dir(estimator: Any) -> str:
    given = private.given_model_dir(estimator)
    is_ours = _ROOT in vars(private.config_of(estimator))
    return checkpoint_copies.folder_for(given) if is_ours else given


def _train(train: Any, estimator: Any, *args: Any, **kwargs: Any) -> Any:
    root = root_of(estimator)
    if root is not None:  # so that all ranks agree on whether max_steps is reached
        checkpoint_copies.share(private.given_model_dir(estimator), root)
    return train(estimator, *args, **kwargs)


def _train_graph(run: Any, estimator: Any, spec: Any, hooks: Any, listeners: Any) -> Any:
    root = root_of(estimator)
    if root is None:
        return run(estimator, spec, hooks, listeners)
    folder = private.given_model_dir(estimator)
    given = [*spec.training_chief_hooks, *hooks, *spec.training_hooks]
    savers = [hook for hook in given if _saves_into(folder, hook)]
    options = private.saver_options(private.config_of(estimator))
    writer = None
    if job.rank() == root and savers:
        writer = savers[0]
    elif job.rank() == root and (options["save_secs"] or options["save_steps"]):
        writer = v1.train.CheckpointSaverHook(folder, scaffold=spec.scaffold, **options)
    dropped = savers[:1] if job.rank() == root else savers
    others = [hook for hook in given if hook not in dropped and type(hook) is not JoinHook]
    saving = SavingHook(folder, root, writer, listeners, others)
    # Estimator puts its check for NaN between these two lists.
    spec = spec._replace(training_chief_hooks=[], training_hooks=[AfterStepHook(saving)])
    return run(private.without_saver(estimator), spec, [saving, *others], [])


def _saves_into(folder: str, hook: Any) -> bool:
    is_saver = isinstance(hook, v1.train.CheckpointSaverHook)
    return is_saver and os.path.abspath(private.folder_of(hook)) == os.path.abspath(folder)


def _evaluate_graph(run: Any, estimator: Any, **parts: Any) -> Any:
    if _is_follower(estimator):
        _check_has_model(estimator, parts["checkpoint_path"], parts["all_hooks"])
        own = checkpoint_copies.private_folder(private.given_model_dir(estimator)).name
        parts["output_dir"] = os.path.join(own, os.path.basename(parts["output_dir"]))
        parts["all_hooks"] = [
            *parts["all_hooks"],
            RestoringHook(private.given_model_dir(estimator)),
        ]
    return run(estimator, **parts)


def _predict(predict: Any, estimator: Any, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(predict).bind(estimator, *args, **kwargs)
    if _is_follower(estimator):
        given, folder = bound.arguments, private.given_model_dir(estimator)
        checkpoint = given.get("checkpoint_path") or estimator.latest_checkpoint()
        given["hooks"] = [*(given.get("hooks") or []), RestoringHook(folder)]
        _check_has_model(estimator, checkpoint, given["hooks"])
    return predict(*bound.args, **bound.kwargs)


def _check_has_model(estimator: Any, checkpoint: Optional[str], hooks: Sequence[Any]) -> None:
    """Estimator would go on with fresh variables, although the root may have a checkpoint."""
    folder = private.given_model_dir(estimator)
    if checkpoint or private.starts_warm(estimator) or checkpoint_copies.is_shared(folder):
        return
    if not any(isinstance(hook, BroadcastGlobalVariablesHook) for hook in hooks):
        raise ValueError(
            f"Rank {job.rank()} finds no checkpoint in {folder!r}, and would use untrained "
            "variables. To use the root's, call this on every rank with "
            f"hooks=[hvd.BroadcastGlobalVariablesHook({root_of(estimator)})]."
        )


def _export(export: Any, estimator: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks that export to one folder in the same second would choose the same name there."""
    if root_of(estimator) is None:
        return export(estimator, export_dir_base, *args, **kwargs)
    base = tf.compat.as_bytes(os.fspath(export_dir_base))
    staging = os.path.join(base, f"temp-{secrets.token_hex(8)}".encode())
    try:
        written = export(estimator, staging, *args, **kwargs)
        seconds = int(os.path.basename(written))
        while True:
            target = os.path.join(base, b"%d" % seconds)
            try:
                tf.io.gfile.rename(written, target)
                return target
            except tf.errors.OpError:
                if not tf.io.gfile.exists(target):
                    raise
            seconds += 1
    finally:
        if tf.io.gfile.exists(staging):
            tf.io.gfile.rmtree(staging)
