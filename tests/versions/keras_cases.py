"""``fit``, on whichever Keras the release names."""

import functools
import importlib
import os

import numpy as np
import tensorflow as tf

import hvd_tf.keras as hvd
from versions import data
from versions.data import HALVES, assert_same, own_batches, whole_batches

_NAME = os.environ["VERSIONS_KERAS"]
keras = tf.keras if _NAME == "tensorflow.keras" else importlib.import_module(_NAME)
IS_KERAS_3 = hasattr(keras, "ops")


def adam():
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
    return build(hvd.DistributedOptimizer(adam(), **options), hvd.rank())


@functools.lru_cache(maxsize=None)
def one_process():
    return train(build(adam(), 0), whole_batches())


def fit(_):
    assert_same(train_together(distributed(), own_batches()), one_process())


def accumulation(_):
    model = distributed(backward_passes_per_step=2, average_aggregated_gradients=True)
    assert_same(train_together(model, own_batches(passes=2)), one_process())


def sharding(_):
    assert_same(train_together(distributed(sharded=True), own_batches()), one_process())


def resuming(folder):
    """Only rank 0 saves and loads."""
    model = distributed()
    train_together(model, own_batches(HALVES[0]))
    if hvd.rank() == 0:
        path = str(folder / ("model.keras" if IS_KERAS_3 else "model.h5"))
        model.save(path)
        model = hvd.load_model(path)
    else:
        model = distributed()
    assert_same(train_together(model, own_batches(HALVES[1])), one_process())
