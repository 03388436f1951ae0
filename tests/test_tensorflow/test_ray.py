"""TensorFlow graph code under RayExecutor. The rest of Ray's tests are in the `torch` leg."""

import numpy as np
from harness import cluster

from hvd_tf.ray import RayExecutor


def descend():
    import tensorflow.compat.v1 as tf

    import hvd_tf as hvd

    hvd.init()
    with tf.Graph().as_default():
        weight = tf.Variable(10.0 + hvd.rank())
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.25))
        step = optimizer.minimize(tf.square(weight - 4.0 * hvd.rank()))
        with hvd.MonitoredTrainingSession() as session:
            for _ in range(3):
                session.run(step)
            return session.run(weight)


def test_a_graph_trains():
    with cluster.running(dict(num_cpus=2)) as (address, _):
        cluster.connect(address)
        executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
        executor.start()
        np.testing.assert_allclose(executor.run(descend), [2 + 8 / 2**3] * 2)
        executor.shutdown()
        cluster.assert_nothing_is_left()
