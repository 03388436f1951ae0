"""The state of an elastic Keras job. It imports Keras only when one is made."""

import weakref
from typing import Any, Dict

from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.training import whole_steps
from hvd_tf._tensorflow.training.elastic_state import VariableState

synced_models: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_in_update(model: Any) -> bool:
    """Whether it is in an update of ``backward_passes_per_step`` or a round of ``sync_every``."""
    from hvd_tf._keras.compat import keras_of
    from hvd_tf._keras.replica_check import replicas_of
    from hvd_tf._keras.subclassing import reducer_of

    reducer = reducer_of(model.optimizer)
    if reducer is None or not whole_steps.takes_steps_alone(reducer.options):
        return False
    replicas = replicas_of(model.optimizer, reducer.exchange)
    session = None if replicas.graph is None else keras_of(model).session()
    return whole_steps.is_under_way(replicas, session)


class TensorFlowKerasState(VariableState):
    """Tracks a model and its optimizer, and each further keyword as an attribute.

    Args:
        model: A Keras model that has been built.
        optimizer: By default, the one that the model was compiled with.
        backend: In graph mode, what gives the session; by default, Keras' backend.
        kwargs: The attributes and their first values.

    Raises:
        ValueError: The model has not been built.

    Example:
        >>> state = hvd.elastic.TensorFlowKerasState(model, optimizer, batch=0, epoch=0)
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        from hvd_tf._keras.compat import fitting, keras_of, optimizers

        keras_of(model).check_backend()
        fitting.enable_wrappers()
        if not model.built:
            raise ValueError(f"The model {model.name!r} must be built first. Call model.build.")
        self.model, self.backend = model, backend
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if self.optimizer is not None:  # a new worker must have the slots that it is to be given
            optimizers.build_for(self._outermost(), model)
        super().__init__(**kwargs)

    def _outermost(self) -> Any:
        """Under ``mixed_float16``, ``compile`` puts a loss scaler around the script's optimizer."""
        from hvd_tf._keras.compat.optimizers import innermost

        compiled = getattr(self.model, "optimizer", None)
        is_around = compiled is not None and innermost(compiled) is self.optimizer
        return compiled if is_around else self.optimizer

    def sync(self) -> None:
        names = list(map(tf_compat.variable_path, self._tracked().values()))
        super().sync()
        if names != list(map(tf_compat.variable_path, self._tracked().values())):
            self.model.train_function = None  # its trace holds the old names
        synced_models.add(self.model)

    def _tracked(self) -> Dict[Any, Any]:
        from hvd_tf._keras.compat import optimizers

        own = list(filter(tf_compat.is_variable, self.model.variables))
        own += [] if self.optimizer is None else optimizers.variables_of(self._outermost())
        known = set(map(id, own))
        others = [] if tf.executing_eagerly() else v1.global_variables()
        return {**dict(enumerate(own)), **{x.name: x for x in others if id(x) not in known}}

    def _session(self) -> Any:
        from hvd_tf._keras.compat import keras_of

        if tf.executing_eagerly():
            return None
        return self.backend.get_session() if self.backend else keras_of(self.model).session()


class KerasState(TensorFlowKerasState):
    """``TensorFlowKerasState`` with Keras' own backend.

    Args:
        model, optimizer, kwargs: As there.

    Raises:
        ValueError: The model has not been built.

    Example:
        >>> state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
