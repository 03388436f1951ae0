"""The private parts of Estimator and of monitored sessions.

Estimator forbids a subclass to override its methods, and canned ones are subclasses already, so
its methods are wrapped in place.
"""

import copy
import functools
import importlib
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from tensorflow.python.training import monitored_session, session_run_hook
from tensorflow.python.training.basic_session_run_hooks import CheckpointSaverHook, StopAtStepHook

_HOOKED_RUN = monitored_session._HookedSession.run.__code__
_ending_first: List[type] = []
_last_actions: List[Callable[[Any], bool]] = []
Wrapper = Callable[..., Any]  # takes the original method, then that method's arguments


def _module(name: str) -> Any:
    return importlib.import_module(f"tensorflow_estimator.python.estimator.{name}")


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


@functools.lru_cache(maxsize=None)
def end_first(kind: type) -> None:
    """A monitored session puts its saver before the script's hooks. These end before the saver."""
    _ending_first.append(kind)
    _order_the_end()


@functools.lru_cache(maxsize=None)
def before_last_save(action: Callable[[Any], bool]) -> None:
    """Runs it after those hooks. It gets the session, and says whether it has changed variables."""
    _last_actions.append(action)
    _order_the_end()


class _LastActions(session_run_hook.SessionRunHook):
    def __init__(self, hooks: Sequence[Any]) -> None:
        self._savers = [hook for hook in hooks if isinstance(hook, CheckpointSaverHook)]

    def end(self, session: Any) -> None:
        if sum(action(session) for action in _last_actions):
            for saver in self._savers:  # which would not save the same step again
                saver._timer.reset()


@functools.lru_cache(maxsize=None)
def _order_the_end() -> None:
    def close(original: Any, session: Any, *args: Any, **kwargs: Any) -> None:
        first = [hook for hook in session._hooks if isinstance(hook, tuple(_ending_first))]
        rest = [hook for hook in session._hooks if not isinstance(hook, tuple(_ending_first))]
        session._hooks = [*first, _LastActions(rest), *rest]
        original(session, *args, **kwargs)

    wrap(monitored_session._MonitoredSession, "_close_internal", close)


def rearrange_hooks(change: Callable[[Sequence[Any]], List[Any]]) -> None:
    """Passes the hooks of every monitored session through the function, before they begin."""

    def __init__(
        original: Any, session: Any, session_creator: Any, hooks: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(session, session_creator, change(hooks or []), *args, **kwargs)

    wrap(monitored_session._MonitoredSession, "__init__", __init__)


def watch_stop_hooks(callback: Callable[[Any, Any, Any], None]) -> None:
    """Reports each ``StopAtStepHook`` with its session and coordinator, once it knows its end."""

    def after_create_session(original: Any, hook: Any, session: Any, coord: Any) -> None:
        original(hook, session, coord)
        callback(hook, session, coord)

    wrap(StopAtStepHook, "after_create_session", after_create_session)


def hooks_around(frame: Any) -> Tuple[List[Any], bool]:
    """The hooks of the monitored run that a frame belongs to, and whether any of them feeds."""
    while frame and frame.f_code is not _HOOKED_RUN:
        frame = frame.f_back
    if frame is None:
        return [], False
    names = frame.f_locals
    given = names["run_context"].original_args.feed_dict
    return list(names["self"]._hooks), names["feed_dict"] is not given


def last_step_of(stop_hook: Any) -> int:
    return int(stop_hook._last_step)


def set_last_step(stop_hook: Any, step: int) -> None:
    stop_hook._last_step = step


def config_of(estimator: Any) -> Any:
    """The public property makes a deep copy."""
    return estimator._config


def given_model_dir(estimator: Any) -> str:
    return vars(estimator)["_model_dir"]


def redirect_model_dir(folder_of: Callable[[Any], str]) -> None:
    """Has every Estimator read its checkpoints from the folder that the function gives for it."""
    _module("estimator").Estimator._model_dir = property(
        folder_of, lambda estimator, folder: vars(estimator).update(_model_dir=folder)
    )


def wrap_method(name: str, wrapper: Wrapper) -> None:
    wrap(_module("estimator").Estimator, name, wrapper)


def wrap_training(wrapper: Wrapper) -> None:
    """The wrapper gets ``(run, estimator, spec, hooks, listeners)`` once the graph is built."""

    def adapter(
        original: Any, self: Any, spec: Any, input_hooks: Any, hooks: Any, step: Any, listeners: Any
    ) -> Any:
        def run(estimator: Any, spec: Any, hooks: Any, listeners: Any) -> Any:
            return original(estimator, spec, input_hooks, hooks, step, listeners)

        return wrapper(run, self, spec, hooks, listeners)

    wrap_method("_train_with_estimator_spec", adapter)


def wrap_evaluation(wrapper: Wrapper) -> None:
    """The wrapper gets ``(run, estimator, **parts)`` once the graph is built.

    The parts are checkpoint_path, scaffold, update_op, eval_dict, all_hooks and output_dir.
    """
    wrap_method("_evaluate_run", wrapper)


def wrap_export(wrapper: Wrapper) -> None:
    """The wrapper gets ``(export, estimator, export_dir_base, ...)``."""
    wrap_method("_export_all_saved_models", wrapper)


def is_installed() -> bool:
    try:
        _module("estimator")
    except (ImportError, AttributeError):  # one that is left over from an older TensorFlow
        return False
    return True


def saved_step(estimator: Any) -> int:
    """By which ``train`` decides whether ``max_steps`` has been reached."""
    return int(_module("estimator")._load_global_step_from_checkpoint_dir(estimator.model_dir))


def wrap_model_fn(wrapper: Callable[[Callable[[], Any], str], Any]) -> None:
    """The wrapper gets a function that builds the model, and the mode."""

    def adapter(
        original: Any, self: Any, features: Any, labels: Any, mode: str, config: Any
    ) -> Any:
        return wrapper(lambda: original(self, features, labels, mode, config), mode)

    wrap_method("_call_model_fn", adapter)


def starts_warm(estimator: Any) -> bool:
    return estimator._warm_start_settings is not None


def without_saver(estimator: Any) -> Any:
    """A twin that adds no ``CheckpointSaverHook`` of its own."""
    twin = copy.copy(estimator)
    twin._config = config_of(estimator).replace(
        save_checkpoints_secs=None, save_checkpoints_steps=None
    )
    return twin


def saver_options(config: Any) -> Dict[str, Any]:
    """Those of ``CheckpointSaverHook`` that come from a ``RunConfig``."""
    options = dict(save_secs=config.save_checkpoints_secs, save_steps=config.save_checkpoints_steps)
    if hasattr(type(config), "checkpoint_save_graph_def"):  # not in TensorFlow 1.15
        options.update(save_graph_def=config.checkpoint_save_graph_def)
    return options


def period_of(saver_hook: Any) -> Tuple[Optional[float], Optional[int]]:
    """In seconds, or else in steps."""
    return saver_hook._timer._every_secs, saver_hook._timer._every_steps


def folder_of(saver_hook: Any) -> str:
    return saver_hook._checkpoint_dir


def save(saver_hook: Any, session: Any, step: int) -> bool:
    """Returns whether one of the hook's own listeners asks to stop."""
    saver_hook._timer.update_last_triggered_step(step)
    return saver_hook._save(session, step)


def has_stopped_early(hooks: Sequence[Any], session: Any) -> bool:
    """Whether a hook of ``make_early_stopping_hook`` or its kin has asked to stop."""
    kind = _module("early_stopping")._StopOnPredicateHook
    return any(session.run(hook._stop_var) for hook in hooks if isinstance(hook, kind))


def would_stop_early(hooks: Sequence[Any]) -> bool:
    """Asks those hooks now, for a rank that takes no more steps."""
    kind = _module("early_stopping")._StopOnPredicateHook
    return any(hook._should_stop_fn() for hook in hooks if isinstance(hook, kind))


def evaluators(listeners: Sequence[Any]) -> List[Any]:
    """The listeners by which ``train_and_evaluate`` evaluates and exports."""
    kind = _module("training")._NewCheckpointListenerForEvaluate
    return [each for each in listeners if isinstance(each, kind)]


def drop_exporters(evaluator: Any) -> None:
    inner = evaluator._evaluator
    inner._eval_spec = inner._eval_spec._replace(exporters=())


def decide_throttling_by(evaluator: Any, agree: Callable[[bool], bool]) -> None:
    """Passes each verdict of the clock behind ``throttle_secs`` through ``agree``.

    The evaluator makes that clock in ``begin``.
    """
    is_due = evaluator._timer.should_trigger_for_step
    evaluator._timer.should_trigger_for_step = lambda step: agree(is_due(step))
