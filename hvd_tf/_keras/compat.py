"""Keras itself, all that differs between its versions, and every use of its private parts."""

import contextlib
import functools
from typing import Any, Callable, Iterator, List, Sequence

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "get_config") and (
        hasattr(value, "apply_gradients") or hasattr(value, "get_gradients")
    )


def innermost(optimizer: Any) -> Any:
    """The optimizer that a loss scaler wraps, or else this one."""
    if "LossScaleOptimizer" not in type(optimizer).__name__:
        return optimizer
    return (
        optimizer.inner_optimizer if hasattr(optimizer, "inner_optimizer") else optimizer._optimizer
    )


def computing_methods(optimizer_class: Any) -> List[str]:
    """The methods that compute gradients and do not call each other. Keras 3 has none."""
    if hasattr(optimizer_class, "compute_gradients"):
        return ["compute_gradients"]
    return [x for x in ("_compute_gradients", "get_gradients") if hasattr(optimizer_class, x)]


@contextlib.contextmanager
def clipping_deferred(optimizer: Any) -> Iterator[Callable[[Any], Any]]:
    """TensorFlow 1.15 clips while it computes gradients. Yields a function that does it later."""
    names = ("clipnorm", "clipvalue") if tf.version.VERSION.startswith("1.") else ()
    limits = {name: vars(optimizer).pop(name) for name in names if name in vars(optimizer)}

    def clip(grad: Any) -> Any:
        if grad is not None and "clipnorm" in limits:
            grad = tf.clip_by_norm(grad, limits["clipnorm"])
        if grad is not None and "clipvalue" in limits:
            grad = tf.clip_by_value(grad, -limits["clipvalue"], limits["clipvalue"])
        return grad

    try:
        yield clip
    finally:
        vars(optimizer).update(limits)


def build(optimizer: Any, weights: Sequence[Any]) -> None:
    """Makes the optimizer's variables, if they do not exist yet."""
    if IS_KERAS_3 and not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(weights)
        optimizer.built = True
    elif hasattr(optimizer, "_create_all_weights"):
        with tf.init_scope(), tf.name_scope(optimizer._name):
            optimizer._create_all_weights(weights)
    elif not IS_KERAS_3 and hasattr(optimizer, "build"):
        with tf.init_scope(), tf.name_scope(optimizer.name):
            optimizer.build(weights)


def count_step(optimizer: Any) -> Any:
    return (optimizer._iterations if IS_KERAS_3 else optimizer.iterations).assign_add(1)


def variables_of(optimizer: Any) -> List[Any]:
    found = getattr(optimizer, "variables", [])
    return list(found if isinstance(found, list) else found())


def slots_of(optimizer: Any, variable: Any) -> List[Any]:
    if hasattr(optimizer, "_slots"):
        by_name = optimizer._slots.get(
            getattr(variable, "_shared_name", None)
            if not tf.executing_eagerly()
            else variable._unique_id,
            {},
        )
        return list(by_name.values())
    places = (
        optimizer._trainable_variables_indices
        if IS_KERAS_3
        else vars(optimizer).get("_index_dict", {})
    )
    place = places.get(optimizer._var_key(variable))
    # Each kind of slot is a list in the order of the model's variables.
    lists = [
        x
        for name, x in vars(optimizer).items()
        if isinstance(x, list) and len(x) == len(places) and name != "_variables"
    ]
    return [] if place is None else [x[place] for x in lists if compat.is_variable(x[place])]


def momentum_buffers(optimizer: Any) -> List[Any]:
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", None) or []
    return [buffer for buffer in found if buffer is not None]


def has_schedule(optimizer: Any) -> bool:
    rate = getattr(optimizer, "_learning_rate", None)
    rate = optimizer.learning_rate if rate is None else rate
    return isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)


def get_value(variable: Any) -> float:
    return float(variable.numpy() if IS_KERAS_3 else keras.backend.get_value(variable))


def set_value(variable: Any, value: float) -> None:
    variable.assign(value) if IS_KERAS_3 else keras.backend.set_value(variable, value)


def run(op: Any) -> Any:
    return v1.keras.backend.get_session().run(op)


def zeros(name: str, shape: Any, dtype: Any) -> Any:
    """A variable that Keras initializes in graph mode, and that no checkpoint holds."""
    with tf.init_scope():
        variable = v1.Variable(
            tf.zeros(shape, dtype),
            False,
            [v1.GraphKeys.LOCAL_VARIABLES],
            name=name,
            use_resource=True,
        )
        if not tf.executing_eagerly():
            run(variable.initializer)
    return variable


def training_flag(training: Any) -> Any:
    return keras.backend.learning_phase() if training is None and not IS_KERAS_3 else training


def add_update(layer: Any, update: Callable[[], Any]) -> None:
    update() if IS_KERAS_3 else layer.add_update(update)


@functools.lru_cache(maxsize=None)
def teach_keras_3(state_of: Callable[[Any], Any]) -> None:
    """Keras 3 asks an optimizer about neither of these. Other optimizers are left as they were."""
    scaler, model = keras.optimizers.LossScaleOptimizer, keras.Model
    scaled_apply, resolve_auto = scaler.apply, model._resolve_auto_jit_compile

    # A loss scaler must see the reduced gradients, or ranks would disagree on skipping a step.
    @compat.entry_point
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        state = state_of(self.inner_optimizer)
        if state is None:
            return scaled_apply(self, grads, trainable_variables)
        sources = list(trainable_variables or self._trainable_variables)
        with state.prepared_for_inner(list(grads), sources) as prepared:
            return scaled_apply(self, prepared, sources)

    # jit_compile="auto" would turn XLA on wherever there is a GPU.
    def resolve(self: Any) -> bool:
        state = state_of(innermost(getattr(self, "optimizer", None)))
        return not (state and state.may_communicate()) and resolve_auto(self)

    scaler.apply, model._resolve_auto_jit_compile = apply, resolve
