"""Wrote the files named format2* in the saved folders, at two ranks, with commit 1af1dba.

Those files must keep loading: never write them again. `graph` ran on TensorFlow 1.15, `compiled` on
2.15, and `keras` on 1.15, 2.15 and 2.22.
"""

import sys
from pathlib import Path

import tensorflow as tf
from test_keras import models

import hvd_tf as hvd

TESTS = Path(__file__).parents[1]
v1 = tf.compat.v1


def graph():
    """Three weights, each with an optimizer of its own, after two updates."""
    target = v1.placeholder(tf.float32, [], name="target")

    def model(name, is_resource, **options):
        start = tf.linspace(0.0, 1.0, 1100)
        weight = v1.get_variable(name, initializer=start, use_resource=is_resource)
        adam = v1.train.AdamOptimizer(0.1)
        optimizer = hvd.DistributedOptimizer(adam, name, sharded=True, **options)
        return optimizer, tf.reduce_sum(tf.square(weight - target)) / 2, [weight]

    optimizer, loss, weights = model("minimized", False)
    steps = [optimizer.minimize(loss, var_list=weights)]
    optimizer, loss, weights = model("applied", True)
    steps.append(optimizer.apply_gradients(optimizer.compute_gradients(loss, weights)))
    tf.group(steps, name="train")
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    optimizer, loss, weights = model("accumulated", False, **options)
    tf.group(optimizer.minimize(loss, var_list=weights), name="accumulate")

    # Rank 0 runs `sender_gradient`, and rank 1 `received` and `receiver_gradient`.
    token = hvd.send(target * [1.0, 2.0], 1, name="hidden")
    tf.identity(tf.gradients(token, target)[0], name="sender_gradient")
    received = tf.identity(hvd.recv([2], tf.float32, 0, "hidden", anchor=target), name="received")
    tf.identity(tf.gradients(tf.square(received), target)[0], name="receiver_gradient")

    with v1.Session() as session:
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for name in ["train", "accumulate", "accumulate"] * 2:
            session.run(name, {target: 2.0 + 2 * hvd.rank()})
        if hvd.rank() == 0:
            v1.train.Saver().save(session, str(TESTS / "saved" / "format2"), write_state=False)


def compiled():
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0])

    @tf.function(jit_compile=True, autograph=False, input_signature=[tf.TensorSpec([2])])
    def step(x):
        def add(i, y):
            return i + 1, hvd.allreduce(y, op=hvd.Sum)

        module.weight.assign_add(tf.while_loop(lambda i, _: i < 2, add, [0, x])[1])
        return {
            "broadcast": hvd.broadcast(x, 1),
            "gathered": hvd.allgather(x),
            "swapped": hvd.alltoall(x),
            "scattered": hvd.reducescatter(x, op=hvd.Sum),
        }

    module.step = step
    step(tf.ones([2]))
    if hvd.rank() == 0:
        tf.saved_model.save(module, str(TESTS / "saved" / "format2_compiled"))


def keras():
    """After one epoch, which is four updates of two passes."""
    version = "keras3" if models.IS_KERAS_3 else "tf1" if models.IS_1 else "keras2"
    kinds = [("optimizers", "h5" if models.IS_1 else "keras"), ("legacy", "h5")]
    for family, suffix in kinds[: len(models.FAMILIES)]:
        options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
        optimizer = hvd.DistributedOptimizer(models.sgd(family), sharded=True, **options)
        model = models.build(optimizer, middle=models.keras.layers.Dense(131, "tanh", name="wide"))
        models.fit(model, True, passes=2)
        if hvd.rank() == 0:
            model.save(str(TESTS / "test_keras" / "saved" / f"format2_{version}.{suffix}"))


hvd.init()
for each in sys.argv[1:]:
    globals()[each]()
