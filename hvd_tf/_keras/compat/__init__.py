"""Keras itself, all that differs between its versions, and every use of its private parts.

One process may hold several Kerases, so each object is served by the one that its class is from:

- `tf.keras` up to TensorFlow 2.15, which was a part of TensorFlow until 2.5, and `tf_keras`
- Keras 3
- the standalone Keras 2.2 and 2.3, which came before `tf.keras`
"""

import functools
import importlib
import importlib.util
import re
import sys
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

from hvd_tf._tensorflow.compat import function_name, outermost_graph, tf, v1
from hvd_tf._tensorflow.training.accumulation import local_zeros

keras = tf.keras  # for what is made before there is any object to go by
_PACKAGE = re.compile(r"(tensorflow(_core)?\.python\.keras|(tf_)?keras(\.src)?)(?=\.)")


class Keras(NamedTuple):
    """One Keras. ``tf.keras`` has the version of its TensorFlow."""

    package: str  # the one that holds its code, as `tf_keras.src` does
    version: Tuple[int, ...]

    @property
    def is_3(self) -> bool:
        return self.version >= (3,)

    @property
    def is_standalone(self) -> bool:
        return self.package == "keras" and self.version < (2, 4)

    def module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    @property
    def backend(self) -> Any:
        return self.module("backend")

    def owns(self, cls: type) -> bool:
        return _package_of(cls) == self.package

    def check_backend(self) -> None:
        name = self.backend.backend() if self.is_3 or self.is_standalone else "tensorflow"
        if name != "tensorflow":
            raise RuntimeError(
                f"hvd_tf serves Keras only on TensorFlow, but its back end is {name!r}. "
                "Set KERAS_BACKEND=tensorflow before Keras is imported."
            )

    def float_type(self) -> str:
        return self.module("backend.config" if self.is_3 else "backend").floatx()

    def get_value(self, variable: Any) -> float:
        return float(variable.numpy() if self.is_3 else self.backend.get_value(variable))

    def set_value(self, variable: Any, value: float) -> None:
        variable.assign(value) if self.is_3 else self.backend.set_value(variable, value)

    def session(self) -> Any:
        if self.is_3:
            raise RuntimeError("Keras 3 has no session. Leave eager execution on, or use tf_keras.")
        return self.backend.get_session()

    def run(self, op: Any) -> Any:
        """Runs an op of a v1 graph in this Keras' session."""
        return self.session().run(op)

    def zeros(self, name: str, shape: Any, dtype: Any) -> Any:
        """A variable that no checkpoint holds. It is initialized at once, even in graph mode."""
        variable = local_zeros(name, shape, dtype)
        with tf.init_scope():
            if not tf.executing_eagerly():
                self.run(variable.initializer)
        return variable

    @property
    def unfused(self) -> Dict[str, Any]:
        """The arguments for such a ``BatchNormalization``."""
        return {} if self.is_3 else {"fused": False}

    def training_flag(self, training: Any) -> Any:
        return self.backend.learning_phase() if training is None and not self.is_3 else training

    def add_update(self, layer: Any, update: Callable[[], Any]) -> None:
        update() if self.is_3 else layer.add_update(update)


def keras_of(value: Any) -> Keras:
    """The Keras of an optimizer, a model or a layer. Anything else gets ``tf.keras``."""
    return keras_of_class(type(value))


def keras_of_class(cls: type) -> Keras:
    package = next(filter(None, map(_package_of, cls.__mro__)), None)
    return _keras_in(package) if package else keras_of_class(keras.Model)


def _package_of(cls: type) -> Optional[str]:
    match = _PACKAGE.match(cls.__module__)
    return match[0].replace("tensorflow_core", "tensorflow") if match else None


@functools.lru_cache(maxsize=None)
def _keras_in(package: str) -> Keras:
    version = sys.modules[package.partition(".")[0]].__version__
    numbers = tuple(map(int, version.split(".")[:2]))
    # Later TensorFlows still hold a copy of 2.5's Keras, and some scripts import from it.
    return Keras(package, min(numbers, (2, 5)) if package.startswith("tensorflow") else numbers)


def is_building_its_graph() -> bool:
    """Before 2.2, even an eager program may train in one graph that Keras builds ahead."""
    graph = None if tf.executing_eagerly() else outermost_graph(v1.get_default_graph())
    return function_name(graph) == "keras_graph"


def imported_tf_keras() -> Any:
    """The module ``tf_keras``, if the program has imported it and ``tf.keras`` is Keras 3."""
    return sys.modules.get("tf_keras") if keras_of_class(keras.Model).is_3 else None


def run(op: Any) -> Any:
    """``Keras.run``, where there is no object to go by."""
    return keras_of_class((imported_tf_keras() or keras).Model).run(op)


def standalone() -> Any:
    """The module ``keras``, if it is the standalone one."""
    # It does not run on a TensorFlow that has a package of that name for its `tf.keras`.
    if not (
        keras_of_class(keras.Model).package.startswith("tensorflow")
        and importlib.util.find_spec("keras")
    ):
        return None
    module = importlib.import_module("keras")
    return module if re.match(r"2\.[0-3]\.", module.__version__) else None
