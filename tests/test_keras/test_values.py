"""The collectives of `hvd_tf.keras`."""

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf.keras as hvd
from test_keras.models import (
    IS_1,
    callbacks,
    keras,
    sgd,
)
from test_keras.models import environment as environment


@on(2)
def test_operations_on_values():
    results = [
        hvd.allreduce(float(hvd.rank())),
        hvd.allgather([hvd.rank()]),
        hvd.broadcast(hvd.rank(), 1),
        hvd.reducescatter([1, 2], op=hvd.Sum),
    ]
    assert all(tf.is_tensor(x) != IS_1 for x in results)
    for result, expected in zip(results, [0.5, [0, 1], 1, [2 + 2 * hvd.rank()]]):
        assert_array_equal(result, expected)
    assert callbacks.BestModelCheckpoint().save_best_only


@pytest.mark.skipif(IS_1, reason="1.15 has no train_step")
@on(2)
def test_operations_inside_a_custom_train_step():
    class Model(keras.Sequential):
        def train_step(self, data):
            mine = tf.reduce_sum(data[0])
            return {
                "mean": hvd.allreduce(mine),
                "last": hvd.broadcast(mine, 1),
                "largest": tf.reduce_max(hvd.allgather([mine])),
                "part": hvd.reducescatter([mine, 2 * mine], op=hvd.Sum)[0],
            }

    model = Model([keras.Input([1]), keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    logs = model.fit(np.float32([[hvd.rank() + 1]]), np.ones((1, 1)), verbose=0).history
    assert logs == {"mean": [1.5], "last": [2], "largest": [2], "part": [3 * (hvd.rank() + 1)]}
