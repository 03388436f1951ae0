"""Keras itself, all that differs between its versions, and every use of its private parts.

There are three families: `tf.keras` of TensorFlow 1.15, Keras 2.15 and Keras 3. Keras 2.15 has two
kinds of optimizer, of which the "legacy" kind is much like that of 1.15.
"""

import re
import warnings
from typing import Any, Callable, Dict, List

from hvd_tf._tensorflow.compat import tf, v1

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")
IS_TENSORFLOW_1 = tf.version.VERSION.startswith("1.")
UNFUSED: Dict[str, Any] = {} if IS_KERAS_3 else {"fused": False}  # for BatchNormalization


def get_value(variable: Any) -> float:
    return float(variable.numpy() if IS_KERAS_3 else keras.backend.get_value(variable))


def set_value(variable: Any, value: float) -> None:
    variable.assign(value) if IS_KERAS_3 else keras.backend.set_value(variable, value)


def run(op: Any) -> Any:
    """Runs an op of a v1 graph in Keras' session."""
    return v1.keras.backend.get_session().run(op)


def zeros(name: str, shape: Any, dtype: Any) -> Any:
    """A variable that is initialized at once, even in graph mode, and that no checkpoint holds."""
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


def lookup_layers(model: Any) -> List[Any]:
    """The model's ``IntegerLookup`` and ``StringLookup`` layers, at any depth."""
    layers = [] if IS_TENSORFLOW_1 else model._flatten_layers()
    return [x for x in layers if hasattr(x, "lookup_table") and hasattr(x, "set_vocabulary")]


def build_config(model: Any) -> Any:
    """What ``build_from_config`` needs to build such a model, or None."""
    return _untracked(model.get_build_config()) if model.built and not IS_TENSORFLOW_1 else None


def _untracked(value: Any) -> Any:
    """A loaded model holds Keras' own subclasses of list and dict, which cannot be unpickled."""
    if isinstance(value, dict):
        return {key: _untracked(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(_untracked, value))
    return value


def forget_train_function(model: Any, is_xla_vetoed: Callable[[Any], bool]) -> None:
    model.train_function = None
    # A saved model holds the choice that "auto" made.
    if IS_KERAS_3 and model.jit_compile and is_xla_vetoed(model):
        model.jit_compile = False


def guard_automatic_xla(is_ours: Callable[[Any], bool], is_vetoed: Callable[[Any], bool]) -> None:
    """Keras 3's ``jit_compile="auto"`` turns XLA on wherever there is a GPU.

    The script has not asked for that, so a step whose collectives XLA refuses runs without it.
    """
    if not IS_KERAS_3:
        return
    resolve = keras.Model._resolve_auto_jit_compile
    make: Any = getattr(keras.Model, "_make_function", None)  # early Keras 3 has none to replace

    def resolve_auto(model: Any) -> bool:
        choice = vars(model)["_hvd_chose_xla"] = resolve(model) and not is_vetoed(model)
        return choice

    def make_function(model: Any, step: Any) -> Any:
        if not (vars(model).get("_hvd_chose_xla") and model.jit_compile and is_ours(model)):
            return make(model, step)
        model._jit_compile = False  # for the outer function only
        try:
            return make(model, _compiled_if_possible(step))
        finally:
            model._jit_compile = True

    keras.Model._resolve_auto_jit_compile, keras.Model._make_function = resolve_auto, make_function


def _compiled_if_possible(step: Any) -> Any:
    compiled, plain = (tf.function(step, jit_compile=each) for each in (True, False))

    @tf.autograph.experimental.do_not_convert
    def either(data: Any) -> Any:
        try:
            return compiled(data)
        except ValueError as error:
            refusal = re.search("XLA cannot compile .*?(?=\\. Pass jit_compile)", str(error))
            if not refusal:
                raise
        warnings.warn(f"{refusal[0]}. Keras runs this step without XLA.", stacklevel=1)
        return plain(data)

    return either
