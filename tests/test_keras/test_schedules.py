"""The callbacks that set the learning rate."""

import numpy as np
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf.keras as hvd
from test_keras.models import (
    callbacks,
    keras,
    sgd,
)
from test_keras.models import environment as environment


@on(2)
def test_warm_up_and_schedule_with_momentum_correction():
    class Line(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(), initializer="zeros")

        def call(self, x):
            return x * self.w

    model = keras.Sequential([keras.Input([1]), Line()])
    model.compile(hvd.DistributedOptimizer(sgd()), lambda _, y: tf.reduce_mean(y))
    schedule = [
        callbacks.LearningRateWarmupCallback(0.4, 2),
        callbacks.LearningRateScheduleCallback(0.4, 0.5, start_epoch=2),
    ]
    history = model.fit(
        np.ones((2, 1)), np.ones((2, 1)), 1, 4, verbose=0, callbacks=schedule
    ).history
    assert_allclose(history["lr"], [0.3, 0.4, 0.4, 0.2], rtol=1e-6)
    weight, velocity, old = 0, 0, 0.1
    for rate in [0.25, 0.3, 0.35, 0.4, 0.4, 0.4, 0.2, 0.2]:
        velocity = 0.5 * rate / old * velocity - rate
        weight, old = weight + velocity, rate
    assert_allclose(model.get_weights()[0], weight, rtol=1e-5)
