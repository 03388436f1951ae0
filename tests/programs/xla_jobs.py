"""Jobs with XLA that need a launch of their own. The first argument names the scenario."""

import os
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf

import hvd_tf as hvd


def stalls_and_leaves(signal_file):
    step = tf.function(lambda name: hvd.allreduce(1.0, name=name), jit_compile=True)
    step("early")
    while hvd.rank() == 1 and not os.path.exists(signal_file):
        time.sleep(0.05)
    try:
        if hvd.rank() == 0:
            step("late")
    except tf.errors.OpError as error:
        print(type(error).__name__, error.message)


def trained(wrap, rows, jit_level):
    """The weights, and the types of op that the last step ran."""
    random = np.random.RandomState(0)
    examples = random.rand(8, 6).astype(np.float32)
    with tf.Graph().as_default():
        hidden = fed = tf.placeholder(tf.float32, [None, 6])
        for layer in range(4):
            weight = tf.Variable(random.randn(6, 6).astype(np.float32), use_resource=layer % 2 == 0)
            hidden = tf.tanh(hidden @ weight)
        optimizer = wrap(tf.train.MomentumOptimizer(0.1, 0.5))
        train = optimizer.minimize(tf.reduce_mean(tf.square(hidden - fed)))
        config = hvd.session_config()
        config.graph_options.optimizer_options.global_jit_level = jit_level
        options, metadata = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata()
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            for _ in range(20):
                session.run(train, {fed: examples[rows]}, options, metadata)
            ops = {node.op for graph in metadata.partition_graphs for node in graph.node}
            return session.run(tf.trainable_variables()), ops


def trains_in_clusters():
    levels, own_rows = tf.OptimizerOptions, slice(hvd.rank(), None, hvd.size())
    expected, _ = trained(lambda optimizer: optimizer, slice(None), levels.OFF)
    weights, ops = trained(hvd.DistributedOptimizer, own_rows, levels.ON_2)
    assert {"_XlaRun", "HvdTfAllreduce"} <= ops, ops
    np.testing.assert_allclose(weights, expected, atol=1e-4)
    print("the weights are right")


if __name__ == "__main__":
    hvd.init()
    globals()[sys.argv[1]](*sys.argv[2:])
