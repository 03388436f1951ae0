"""Getting around ``fit`` and between its steps, in every Keras."""

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, Dict, Iterator, List, Set

from hvd_tf._keras.compat import Keras, imported_tf_keras, keras, keras_of, keras_of_class, models
from hvd_tf._keras.compat.callbacks import Callback
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training.sharding import replaced

Arguments = Dict[str, Any]  # those of ``fit``, by their names
Fit = Callable[[Arguments], Any]

_fitting: Set[int] = set()  # the ids of the models; one kind of `fit` may call another


class FitWrapper(Callback):
    """A callback that may change the arguments of the ``fit`` that it is given to."""

    def around_fit(self, fit: Fit, model: Any, arguments: Arguments) -> Any:
        raise NotImplementedError


def enable_wrappers() -> None:
    """For each Keras that has been imported. Python looks ``model.fit`` up before its arguments."""
    standalone = sys.modules.get("keras")
    for module in filter(None, [keras, imported_tf_keras(), standalone]):
        if hasattr(module, "Model"):
            _enable(keras_of_class(module.Model))


@functools.lru_cache(maxsize=None)
def _enable(family: Keras) -> None:
    names = ["models"] if family.is_3 else ["engine.training"]
    names += ["engine.training_v1"] * (not family.is_standalone and (2, 2) <= family.version < (3,))
    for model_class in (family.module(name).Model for name in names):
        model_class.fit = _wrapped(model_class.fit)
        if "fit_generator" in vars(model_class):
            model_class.fit_generator = _wrapped(model_class.fit_generator)


def _wrapped(original: Any) -> Any:
    @functools.wraps(original)
    def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = inspect.signature(original).bind(model, *args, **kwargs)
        except TypeError:  # the standalone Keras also takes older names
            bound = None
        given = bound.arguments.get("callbacks") if bound else None
        listed = given if isinstance(given, (list, tuple)) else []
        wrappers = [each for each in listed if isinstance(each, FitWrapper)]
        if not (bound and wrappers) or id(model) in _fitting:
            return original(model, *args, **kwargs)

        def call(arguments: Arguments) -> Any:
            # By their names, since the standalone Keras takes only the first few by position.
            named = {name: x for name, x in arguments.items() if name not in ("self", "kwargs")}
            return original(model, **named, **arguments.get("kwargs", {}))

        inner: Any = call
        for wrapper in wrappers:
            inner = functools.partial(wrapper.around_fit, inner, model)
        bound.apply_defaults()
        _fitting.add(id(model))
        try:
            return inner(dict(bound.arguments))
        finally:
            _fitting.remove(id(model))

    return fit


def is_symbolic(model: Any) -> bool:
    """Whether its train function takes a batch, and not an iterator."""
    return not tf.executing_eagerly() or keras_of(model).is_standalone


def can_skip(model: Any) -> bool:
    """The eager ``fit`` of 2.0 and 2.1 keeps its train function to itself."""
    return is_symbolic(model) or keras_of(model).version >= (2, 2)


class _Steps:
    """Stands in for a train function."""

    def __init__(self, function: Any, call: Callable[[Any, Any], Any]) -> None:
        self.function, self._call = function, call

    def __call__(self, data: Any) -> Any:
        return self._call(self.function, data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


@contextlib.contextmanager
def steps_through(model: Any, call: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Has ``fit`` take each step as ``call(train_function, data)``."""
    name = "_make_train_function" if is_symbolic(model) else "make_train_function"
    make = getattr(model, name)

    def make_train_function(*args: Any, **kwargs: Any) -> Any:
        make(*args, **kwargs)
        if not isinstance(model.train_function, _Steps):
            model.train_function = _Steps(model.train_function, call)
        return model.train_function

    try:
        with replaced(model, {name: make_train_function}):
            yield
    finally:
        if isinstance(vars(model).get("train_function"), _Steps):
            model.train_function = model.train_function.function


def steps_per_call(model: Any) -> int:
    family = keras_of(model)
    if is_symbolic(model) or family.version < (2, 3):
        return 1
    return int(model.steps_per_execution if family.is_3 else model._steps_per_execution.numpy())


def drop_batch(model: Any, data: Any) -> None:
    """``data`` is the argument of the train function. In a graph, it may be a dataset's tensors."""
    if not is_symbolic(model):
        next(data)
        return
    tensors = [each.op for each in tf.nest.flatten(data) if tf.is_tensor(each)]
    if tensors:
        keras_of(model).run(tensors)


def evaluate_batch(model: Any, data: Any) -> Any:
    """What a symbolic model's train function would return, with no update."""
    model._make_test_function()
    return model.test_function(data)


def is_endless(model: Any, data: Any) -> bool:
    """Whether it is a dataset that each epoch reads on from where the last one has stopped."""
    if not isinstance(data, tf.compat.v2.data.Dataset):
        return False
    count = tf.data.experimental.cardinality(data)
    count = keras_of(model).run(count) if is_symbolic(model) else count.numpy()
    return bool(count == tf.data.experimental.INFINITE_CARDINALITY)


def has_plain_step(model: Any) -> bool:
    """Whether a call of its train function is one step of Keras' own, outside XLA."""
    family = keras_of(model)
    if is_symbolic(model):
        return True
    is_compiled = family.version >= (2, 8) and model._jit_compile
    return not (is_compiled or has_own_step(model) or steps_per_call(model) > 1)


def has_own_step(model: Any) -> bool:
    if is_symbolic(model):
        return False
    owner = next(each for each in type(model).__mro__ if "train_step" in vars(each))
    return "train_step" in vars(model) or not keras_of(model).owns(owner)


def moving_weights(model: Any) -> List[Any]:
    """Those that a forward pass may change. A frozen layer's kernel is not one of them."""
    family, weights = keras_of(model), model.non_trainable_weights
    if family.is_standalone:
        return weights
    if not family.is_3:
        return [each for each in weights if isinstance(each, tf.Variable) and not each.trainable]
    frozen = {id(each) for layer in models.layers_of(model) for each in layer._trainable_variables}
    return [each for each in weights if id(each) not in frozen]


def metric_variables(model: Any) -> List[Any]:
    return [] if is_symbolic(model) else [x for metric in model.metrics for x in metric.variables]
