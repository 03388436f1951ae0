"""Which of an Estimator's graphs have sharded tables: those that all ranks run together."""

import contextlib
import functools
import inspect
import threading
from typing import Any, Iterator

from hvd_tf._tensorflow.compat import estimator as private
from hvd_tf._tensorflow.session.monitored import BroadcastGlobalVariablesHook
from hvd_tf._tensorflow.tables.parts import whole_tables


class _State(threading.local):
    is_on_all_ranks = False


_state = _State()


@functools.lru_cache(maxsize=None)
def enable() -> None:
    private.wrap_method("train", _train)
    private.wrap_method("evaluate", _evaluate)
    private.wrap_export(_export)
    private.wrap_model_fn(_model_fn)


@contextlib.contextmanager
def _on_all_ranks() -> Iterator[None]:
    before, _state.is_on_all_ranks = _state.is_on_all_ranks, True
    try:
        yield
    finally:
        _state.is_on_all_ranks = before


def _train(train: Any, *args: Any, **kwargs: Any) -> Any:
    with _on_all_ranks():  # also in the evaluations of train_and_evaluate
        return train(*args, **kwargs)


def _evaluate(evaluate: Any, *args: Any, **kwargs: Any) -> Any:
    hooks = inspect.signature(evaluate).bind(*args, **kwargs).arguments.get("hooks")
    listed = hooks if isinstance(hooks, (list, tuple)) else []
    is_collective = any(isinstance(hook, BroadcastGlobalVariablesHook) for hook in listed)
    with _on_all_ranks() if is_collective else contextlib.nullcontext():
        return evaluate(*args, **kwargs)


def _export(export: Any, *args: Any, **kwargs: Any) -> Any:
    with whole_tables():
        return export(*args, **kwargs)


def _model_fn(call: Any, mode: str) -> Any:
    is_sharded = mode == "train" or (mode == "eval" and _state.is_on_all_ranks)
    with contextlib.nullcontext() if is_sharded else whole_tables():
        return call()
