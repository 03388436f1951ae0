"""Small Keras models on the digits, for comparing several ranks with one process."""

import contextlib

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import hvd_tf
import hvd_tf.keras as hvd

keras = tf.keras
VERSION = tuple(map(int, tf.__version__.split(".")[:2]))
IS_1 = VERSION < (2,)
IS_KERAS_3 = hasattr(keras, "ops")
BATCH, STEPS = 24, 4
IMAGES, LABELS = (x[: BATCH * STEPS] for x in load_digits(return_X_y=True))
IMAGES = (IMAGES / 16).astype(np.float32)
LOSS = "sparse_categorical_crossentropy"
callbacks = hvd.callbacks
FAMILIES = ["optimizers"] + ["legacy"] * (not IS_1 and not IS_KERAS_3)


def environment():
    """A job for the modules that import this, which TensorFlow 1.15 runs in graph mode."""
    return {"TF_NUM_INTRAOP_THREADS": "1"}


def sgd(family="optimizers", **options):
    module = keras.optimizers.legacy if family == "legacy" else keras.optimizers
    return module.SGD(**{"learning_rate": 0.1, "momentum": 0.5, **options})


def adam(family="optimizers", **options):
    module = keras.optimizers.legacy if family == "legacy" else keras.optimizers
    return module.Adam(**{"learning_rate": 0.01, "epsilon": 1e-4, **options})


def loss_scaled(optimizer):
    if IS_1:
        return keras.mixed_precision.experimental.LossScaleOptimizer(optimizer, "dynamic")
    return keras.mixed_precision.LossScaleOptimizer(optimizer)


def value_of(variable):
    return variable.numpy() if tf.executing_eagerly() else keras.backend.get_value(variable)


def build(optimizer, seed=0, middle=None, names=("hidden", "out"), **options):
    layers = [
        keras.layers.Dense(8, name=names[0]),
        *([middle] if middle else []),
        keras.layers.Dense(10, name=names[1]),
        keras.layers.Activation("softmax", dtype="float32"),
    ]
    outputs = inputs = keras.Input([64])
    for layer in layers:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    random = np.random.RandomState(seed)
    model.set_weights([random.uniform(0.01, 0.1, x.shape) for x in model.get_weights()])
    model.compile(optimizer, LOSS, **options)
    return model


def fit(model, is_shared, passes=1, images=IMAGES, **options):
    rows = slice(hvd.rank(), None, hvd.size()) if is_shared else slice(None)
    size = BATCH // (hvd.size() if is_shared else 1) // passes
    return model.fit(images[rows], LABELS[rows], size, shuffle=False, verbose=0, **options)


def assert_same_weights(first, second, tolerance=1e-5):
    """Of the layers: on 2.9, a model's own list also has an experimental optimizer's."""
    first, second = ([x for y in m.layers for x in y.get_weights()] for m in (first, second))
    assert len(first) == len(second) > 0
    for a, b in zip(first, second):
        assert_allclose(a, b, atol=tolerance, equal_nan=False)


@contextlib.contextmanager
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def save_on_rank_0(model, path):
    if hvd.rank() == 0:
        model.save(str(path))
    hvd_tf.allgather_object("saved")
    return str(path)


def scalar(name="w"):
    return keras.Variable(0.0, name=name) if IS_KERAS_3 else tf.Variable(0.0, name=name)


def gradients(slopes, weights, tape_op=None):
    """Of a linear loss. A slope of None leaves its weight unused."""
    with tf.GradientTape() as tape:
        loss = sum(w * slope for w, slope in zip(weights, slopes) if slope is not None)
    if tape_op is not None:
        tape = hvd_tf.DistributedGradientTape(tape, op=tape_op)
    return tape.gradient(loss, weights)
