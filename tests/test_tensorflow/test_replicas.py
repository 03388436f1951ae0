"""Models that drift apart are noticed."""

import contextlib
import warnings

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import on

import hvd_tf as hvd


def flipped(array, ranks):
    array = array.copy()
    array.view(np.uint8).flat[-array.itemsize] ^= hvd.rank() in ranks
    return array


@contextlib.contextmanager
def differences(words):
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        yield
    assert words in caught.value.message, caught.value.message


@on(3, "2+1")
def test_one_flipped_bit_in_a_graph():
    values = np.linspace(1, 2, 100_000).astype(np.float32)
    with session() as s:
        same = v1.get_variable("same", initializer=values)
        v1.get_variable("empty", [0, 3])
        v1.get_variable("own", initializer=hvd.rank(), trainable=False)
        v1.get_variable("dense/kernel", initializer=flipped(values, [0]), use_resource=False)
        v1.get_variable("scalar", initializer=np.float64(hvd.rank()))
        check, broadcast = hvd.check_replicas(), hvd.broadcast_global_variables(1)
        s.run(v1.global_variables_initializer())
        with differences("2 of their variables: dense/kernel on rank 0; scalar on rank 1, 2."):
            s.run(check)
        s.run(hvd.check_replicas([same]))
        s.run(broadcast)
        s.run(check)
        (gather,) = [op for op in s.graph.get_operations() if op.type == "HvdTfAllgather"][:1]
        assert gather.inputs[0].shape.as_list() == [1, 4]


@on(1, 2)
def test_eagerly_and_in_a_function():
    variables = [tf.Variable(flipped(np.ones(3, np.float16), [1]), name="w"), tf.Variable(True)]
    for check in (hvd.check_replicas, tf.function(lambda vs: hvd.check_replicas(vs) and None)):
        check(variables[1:])
        with differences("w on rank 1.") if hvd.size() > 1 else contextlib.nullcontext():
            check(variables)
    with pytest.raises(ValueError, match="no variables"):
        hvd.check_replicas()


def own_loss():
    weight = v1.get_variable("weight", initializer=1.0)
    return weight, weight * float(hvd.rank())


@on(2)
def test_the_hook():
    with tf.Graph().as_default():
        weight, _ = own_loss()
        drift = weight.assign_add(float(hvd.rank()))
        with hvd.MonitoredTrainingSession(hooks=[hvd.CheckReplicasHook(3)]) as monitored:
            for step in (weight, drift, drift):
                monitored.run(step)
            with differences("weight on rank 1."):
                monitored.run(drift)
    with pytest.raises(ValueError, match="not 0"):
        hvd.CheckReplicasHook(0)


def clipped(optimizer, weight, loss):
    ((grad, _),) = optimizer.compute_gradients(loss)
    return tf.cond(grad > 0, lambda: tf.clip_by_norm(grad, 1), lambda: grad)


def fed(optimizer, weight, loss):
    optimizer.compute_gradients(loss)
    return v1.placeholder(tf.float32, [])


SOURCES = {
    "tf.gradients": (lambda _, w, loss: tf.gradients(loss, w)[0] * 2, 1),
    "a reduction in the model": (
        lambda _, w, loss: tf.gradients(loss * hvd.allreduce(tf.constant(1.0)), w)[0],
        1,
    ),
    "allreduce": (lambda _, w, loss: hvd.allreduce(tf.gradients(loss, w)[0]) * 2, 0),
    "compute_gradients": (clipped, 0),
    "a placeholder": (fed, 0),
}


@on(1, 2)
@pytest.mark.parametrize("source", SOURCES)
def test_gradients_that_were_never_reduced(source):
    make, expected = SOURCES[source]
    with tf.Graph().as_default(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        weight, loss = own_loss()
        for _ in range(2):
            optimizer.apply_gradients([(make(optimizer, weight, loss), weight)])
    ours = [str(each.message) for each in caught if "never reduced" in str(each.message)]
    assert len(ours) == expected * (hvd.size() > 1)
    assert all("test_replicas.py:" in message for message in ours)
