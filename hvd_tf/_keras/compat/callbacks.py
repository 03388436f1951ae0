"""A callback that the ``fit`` of every Keras takes."""

import functools
from typing import Any, Callable, List

from hvd_tf._keras.compat import Keras, keras, keras_of
from hvd_tf._tensorflow.compat import tf


class Callback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Its hooks for training are ``on_batch_begin`` and ``on_batch_end``: 2.2.4 calls no others."""

    def set_model(self, model: Any) -> None:
        keras_of(model).check_backend()
        _share_epoch_logs(keras_of(model))
        super().set_model(model)

    # Keras 2 asks each callback these three things, and Keras 3's class has no answers.
    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("batch_begin", "batch_end", "train_batch_begin", "train_batch_end")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("test_batch_begin", "test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("predict_batch_begin", "predict_batch_end")

    def _overrides(self, *hooks: str) -> bool:
        """Keras marks the hooks that do nothing."""
        return not all(hasattr(getattr(self, f"on_{hook}"), "_is_default") for hook in hooks)


def rearrange(keras: Keras, change: Callable[[List[Any]], List[Any]]) -> None:
    """Passes every list of callbacks through the function, in ``fit`` as in ``evaluate``."""
    callback_list = keras.module("callbacks").CallbackList
    original = callback_list.__init__

    @functools.wraps(original)
    def __init__(self: Any, callbacks: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, change(tf.nest.flatten(callbacks or [])), *args, **kwargs)

    callback_list.__init__ = __init__


def saves(keras: Keras, callback: Any) -> bool:
    """Whether it is one of Keras' own that write checkpoints. Not every Keras has the second."""
    names = ("ModelCheckpoint", "BackupAndRestore")
    return any(each.__name__ in names and keras.owns(each) for each in type(callback).__mro__)


@functools.lru_cache(maxsize=None)
def _share_epoch_logs(keras: Keras) -> None:
    """2.3 and 2.4 give some callbacks a copy of the logs, so they would miss what ours write."""
    if keras.is_standalone or keras.version not in [(2, 3), (2, 4)]:
        return
    callback_list = keras.module("callbacks").CallbackList
    original = callback_list.on_epoch_end

    def on_epoch_end(self: Any, epoch: int, logs: Any = None) -> None:
        if not any(isinstance(each, Callback) for each in self.callbacks):
            return original(self, epoch, logs)
        logs = {} if logs is None else logs
        logs.update(keras.module("utils.tf_utils").to_numpy_or_python_type(logs))
        for each in self.callbacks:
            each.on_epoch_end(epoch, logs)

    callback_list.on_epoch_end = on_epoch_end
