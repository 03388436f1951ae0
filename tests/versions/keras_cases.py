"""``fit``, on whichever Keras the release names."""

import functools
import importlib
import os
import sys

import numpy as np
import pytest
import tensorflow as tf
from harness import slow_links
from harness.launch import ROOT

import hvd_tf.keras
from versions import data
from versions.cases import REFUSED
from versions.data import HALVES, STEPS, assert_same, own_batches, whole_batches

_NAME = os.environ["VERSIONS_KERAS"]
keras = tf.keras if _NAME == "tensorflow.keras" else importlib.import_module(_NAME)
IS_KERAS_3 = hasattr(keras, "ops")
IS_STANDALONE = _NAME == "keras"
sys.path.append(str(ROOT / "compat"))
hvd = importlib.import_module("horovod.keras") if IS_STANDALONE else hvd_tf.keras


def plain_optimizer():
    if IS_STANDALONE:
        keras.backend.clear_session()  # the harness has dropped the graph of its last one
        return keras.optimizers.SGD(0.05, momentum=0.9)  # its Adam races with its count of steps
    return keras.optimizers.Adam(0.01, epsilon=1e-3)


def build(optimizer, seed):
    inputs = keras.Input((data.WIDTHS[0],))
    hidden = keras.layers.Dense(data.WIDTHS[1], activation="tanh", use_bias=False)(inputs)
    model = keras.Model(inputs, keras.layers.Dense(data.WIDTHS[2], use_bias=False)(hidden))
    model.set_weights(data.initial_weights(seed))
    model.compile(optimizer, "mse")
    return model


def train(model, batches, callbacks=()):
    inputs, targets = map(np.concatenate, zip(*batches))
    size = len(batches[0][0])
    model.fit(inputs, targets, size, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model.get_weights()


def train_together(model, batches):
    return train(model, batches, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])


def distributed(**options):
    """The ranks start from different weights."""
    return build(hvd.DistributedOptimizer(plain_optimizer(), **options), hvd.rank())


def sgd_in_numpy():
    weights, velocities = data.initial_weights(0), [0, 0]
    for inputs, targets in whole_batches():
        hidden = np.tanh(inputs @ weights[0])
        errors = 2 * (hidden @ weights[1] - targets) / targets.size
        gradients = inputs.T @ (errors @ weights[1].T * (1 - hidden**2)), hidden.T @ errors
        velocities = [0.9 * v - 0.05 * gradient for v, gradient in zip(velocities, gradients)]
        weights = [weight + v for weight, v in zip(weights, velocities)]
    return weights


@functools.lru_cache(maxsize=None)
def one_process():
    if IS_STANDALONE:  # without hvd_tf, 2.2.4's results differ from run to run
        return sgd_in_numpy()
    return train(build(plain_optimizer(), 0), whole_batches())


def fit(_):
    assert_same(train_together(distributed(), own_batches()), one_process())


def refusal_of(option, value):
    with pytest.raises(ValueError, match=f"{option}={value} needs .* keras.optimizers.SGD"):
        hvd_tf.keras.DistributedOptimizer(plain_optimizer(), **{option: value})
    return REFUSED


def accumulation(_):
    if IS_STANDALONE:
        return refusal_of("backward_passes_per_step", 2)
    model = distributed(backward_passes_per_step=2, average_aggregated_gradients=True)
    assert_same(train_together(model, own_batches(passes=2)), one_process())


def sharding(_):
    if IS_STANDALONE:
        return refusal_of("sharded", True)
    assert_same(train_together(distributed(sharded=True), own_batches()), one_process())


class Sines(keras.layers.Layer):
    """The loss of ``harness.slow_links``, for a batch that is one row."""

    def build(self, _):
        shapes = slow_links.SHAPES.items()
        self.parts = [self.add_weight(name=k, shape=x, initializer="zeros") for k, x in shapes]

    def call(self, row):
        flat = tf.concat([tf.reshape(each, [-1]) for each in self.parts], 0)
        return tf.reduce_sum(tf.sin(row * flat), 1, keepdims=True)

    def compute_output_shape(self, shape):
        return shape[0], 1


def check_fewer_bytes(rank, period):
    if IS_STANDALONE:
        keras.backend.clear_session()
    batches = [slow_links.batch(step, hvd.rank()) for step in range(STEPS)]
    rows = np.array([np.concatenate(list(batch.values()), None) for batch in batches])
    inputs = keras.Input(rows.shape[1:])
    model = keras.Model(inputs, Sines()(inputs))
    model.set_weights(list(slow_links.start().values()))
    plain = keras.optimizers.SGD(slow_links.RATE, momentum=slow_links.MOMENTUM)
    options = slow_links.options(hvd_tf.keras, rank, period)
    model.compile(hvd_tf.keras.DistributedOptimizer(plain, **options), lambda _, loss: loss)
    model.fit(rows, np.zeros((STEPS, 1), np.float32), 1, shuffle=False, verbose=0)
    actual = dict(zip(slow_links.SHAPES, model.get_weights()))
    slow_links.assert_right(actual, slow_links.expected(range(STEPS), rank, period))


def low_rank(_):
    check_fewer_bytes(slow_links.RANK, 1)


def sync_every(_):
    if IS_STANDALONE:
        return refusal_of("sync_every", 3)
    for rank in (None, slow_links.RANK):
        check_fewer_bytes(rank, 3)


def resuming(folder):
    """Only rank 0 saves and loads."""
    model = distributed()
    train_together(model, own_batches(HALVES[0]))
    if hvd.rank() == 0:
        path = str(folder / ("model.keras" if IS_KERAS_3 else "model.h5"))
        model.save(path)
        if IS_STANDALONE:
            keras.backend.clear_session()  # as the other rank does, for its new model
        model = hvd.load_model(path)
    else:
        model = distributed()
    assert_same(train_together(model, own_batches(HALVES[1])), one_process())


def tables(folder):
    """Rank 0's checkpoint goes into Keras' own layer."""
    if IS_STANDALONE:
        with pytest.raises(ValueError, match="standalone Keras has no ShardedEmbedding"):
            hvd_tf.keras.ShardedEmbedding.for_keras(keras)
        return REFUSED

    def model_of(kind, optimizer):
        ids, first = keras.Input((), dtype="int32"), keras.initializers.Constant(data.TABLE)
        model = keras.Model(ids, kind(*data.TABLE.shape, first)(ids))
        model.compile(optimizer, "mse")
        return model

    def batches(ids):
        return [(each, np.zeros((len(each), 2), np.float32)) for each in ids]

    path = str(folder / ("model.weights.h5" if IS_KERAS_3 else "model"))
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    callbacks += [keras.callbacks.ModelCheckpoint(path, save_weights_only=True)] * (hvd.rank() == 0)
    sharded = hvd.ShardedEmbedding.for_keras(keras)
    model = model_of(sharded, hvd.DistributedOptimizer(plain_optimizer()))
    train(model, batches(data.IDS[:, hvd.rank() :: 2]), callbacks)
    if hvd.rank() == 0:
        plain = model_of(keras.layers.Embedding, plain_optimizer())
        expected = train(plain, batches(data.IDS))
        plain.set_weights([data.TABLE])
        plain.load_weights(path)
        np.testing.assert_allclose(plain.get_weights(), expected, atol=1e-5)
