"""One view of the models of every Keras, and of their files."""

import json
import os
import re
import warnings
import zipfile
from typing import Any, Callable, Iterator, List

from hvd_tf._keras.compat import Keras, keras_of
from hvd_tf._tensorflow.compat import tf


def layers_of(model: Any) -> List[Any]:
    """The model and its layers, at any depth."""
    keras = keras_of(model)
    if keras.is_standalone:
        return [model]  # it has none of the layers that we look for
    if keras.version >= (2, 3):
        return list(model._flatten_layers())
    layer = keras.module("engine.base_layer").Layer  # the others are lists and dicts of layers
    return list({id(each): each for each in _nested(model) if isinstance(each, layer)}.values())


def _nested(holder: Any) -> Iterator[Any]:
    yield holder
    for each in holder._layers:
        yield from _nested(each)


def lookup_layers(model: Any) -> List[Any]:
    """The model's ``IntegerLookup`` and ``StringLookup`` layers, from 2.6 on."""
    layers = layers_of(model)
    return [x for x in layers if hasattr(x, "lookup_table") and hasattr(x, "set_vocabulary")]


def mutable_tables(model: Any) -> List[Any]:
    """Those in which layers keep their vocabularies before 2.6."""
    layers = layers_of(model) if keras_of(model).version < (2, 6) else []
    tables = [vars(x).get("_table") for x in layers if hasattr(x, "set_vocabulary")]
    return [table for table in tables if hasattr(table, "insert")]


def build_config(model: Any) -> Any:
    """What ``build_from_config`` needs to build such a model, or None."""
    if not model.built:
        return None
    if keras_of(model).version >= (2, 12):
        return _plain(model.get_build_config())
    shape = vars(model).get("_build_input_shape")  # not every model notes it
    return None if shape is None else {"input_shape": _plain(shape)}


def build_from_config(model: Any, config: Any) -> None:
    if keras_of(model).version >= (2, 12):
        model.build_from_config(config)
    elif config["input_shape"] is not None:
        model.build(config["input_shape"])


def when_built_by_fit(model: Any, action: Callable[[], None]) -> None:
    """Has the running ``fit`` trace its step, which builds the model, and act before running it.

    Nothing happens where ``fit`` traces no step, or has already taken hold of its function.
    """
    keras = keras_of(model)
    if keras.version < (2, 4) or not tf.executing_eagerly() or model.run_eagerly:
        return
    train = model.train_function
    if train is None or not (keras.is_3 or hasattr(train, "get_concrete_function")):
        return

    def first_step(iterator: Any) -> Any:
        model.train_function = train
        if isinstance(iterator, tf.data.Iterator):  # as in `fit`, but not in `train_on_batch`
            _trace_keras_3(model, iterator) if keras.is_3 else train.get_concrete_function(iterator)
            action()
        return train(iterator)

    model.train_function = first_step


def _trace_keras_3(model: Any, iterator: Any) -> None:
    """Its ``train_function`` is plain Python, so the step gets a trace of its own."""

    def argument(spec: Any) -> Any:
        if isinstance(spec, tf.OptionalSpec):  # stands for None in a dataset
            return None
        if isinstance(spec, tf.TensorSpec) and spec.shape.ndims and spec.shape[0] is None:
            return tf.TensorSpec([2, *spec.shape[1:]], spec.dtype)  # a step may need a batch size
        return spec

    is_compiled = model.jit_compile and not vars(model).get("_hvd_chose_xla")
    step = tf.function(model.train_step, jit_compile=bool(is_compiled))
    step.get_concrete_function(tf.nest.map_structure(argument, iterator.element_spec))


def _plain(value: Any) -> Any:
    """A loaded model holds Keras' own subclasses of list and dict, which cannot be unpickled."""
    if isinstance(value, tf.TensorShape):
        return None if value.ndims is None else tuple(value.as_list())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value


def is_file_of_keras_2(filepath: Any) -> bool:
    """By what the file says. Keras refuses one that cannot be read, in its own words."""
    import h5py  # every Keras needs it

    if not isinstance(filepath, (str, os.PathLike)):
        return False
    if os.path.isdir(filepath):
        return os.path.exists(os.path.join(filepath, "saved_model.pb"))
    if h5py.is_hdf5(filepath):
        with h5py.File(filepath, "r") as file:
            return tf.compat.as_str(file.attrs.get("keras_version", "")).startswith("2.")
    if not zipfile.is_zipfile(filepath):
        return False
    with zipfile.ZipFile(filepath) as archive:
        if "metadata.json" not in archive.namelist():
            return False
        return json.loads(archive.read("metadata.json"))["keras_version"].startswith("2.")


def forget_train_function(model: Any, is_xla_vetoed: Callable[[Any], bool]) -> None:
    model.train_function = None
    # A saved model holds the choice that "auto" made.
    if keras_of(model).is_3 and model.jit_compile and is_xla_vetoed(model):
        model.jit_compile = False


def guard_automatic_xla(
    keras: Keras, is_ours: Callable[[Any], bool], is_vetoed: Callable[[Any], bool]
) -> None:
    """Keras 3's ``jit_compile="auto"`` turns XLA on wherever there is a GPU.

    The script has not asked for that, so a step whose collectives XLA refuses runs without it.
    """
    if not keras.is_3:
        return
    model_class = keras.module("models").Model
    resolve = model_class._resolve_auto_jit_compile
    make: Any = getattr(model_class, "_make_function", None)  # early Keras 3 has none to replace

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

    model_class._resolve_auto_jit_compile, model_class._make_function = resolve_auto, make_function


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
