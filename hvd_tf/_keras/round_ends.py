"""With ``sync_every``, has ``fit`` combine the weights before anything validates or saves them."""

import functools
from typing import Any

from hvd_tf._keras.compat import Keras, callbacks, keras_of, optimizers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training import replica_set


@functools.lru_cache(maxsize=None)
def add_to_every_fit(keras: Keras) -> None:
    callbacks.rearrange(keras, lambda given: [_FinishRounds(), *given])


def finish(model: Any, even_if_empty: bool = False) -> None:
    session = None if tf.executing_eagerly() else keras_of(model).session()
    weights = [each for each in model.weights if compat.is_variable(each)]
    replica_set.finish_rounds(session, weights, even_if_empty)


class _FinishRounds(callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self._is_training = False  # an `evaluate` of its own may be on one rank only

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_training = True

    def on_test_begin(self, logs: Any = None) -> None:
        if self._is_training:
            finish(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        finish(self.model)

    def on_train_end(self, logs: Any = None) -> None:
        """With ``use_ema``, Keras has just given the weights each rank's own moving average."""
        optimizer = self.model.optimizer  # which a model with a train_step of its own may lack
        if optimizer is not None and vars(optimizers.innermost(optimizer)).get("use_ema"):
            finish(self.model, even_if_empty=True)
