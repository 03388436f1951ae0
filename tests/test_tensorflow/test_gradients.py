"""Gradients of the ops, against one process that holds every rank's input."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, session
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd

SCALED = dict(prescale_factor=0.5, postscale_factor=3.0)


def product(xs):
    return xs[0] * product(xs[1:]) if xs else 1.0


# Each: the collective, its meaning, and whether its gradient is that of the ranks' mean loss.
CASES = {
    "Sum": (lambda x: hvd.allreduce(x, op=hvd.Sum, **SCALED), lambda xs: 1.5 * sum(xs), False),
    "Average": (lambda x: hvd.allreduce(x, name="mean"), lambda xs: sum(xs) / len(xs), False),
    "Min": (lambda x: hvd.allreduce(x, op=hvd.Min), lambda xs: tf.reduce_min(xs, 0), False),
    "Max": (
        lambda x: hvd.allreduce(x, op=hvd.Max, **SCALED),
        lambda xs: 1.5 * tf.reduce_max(xs, 0),
        False,
    ),
    "Product": (
        lambda x: hvd.allreduce(x, op=hvd.Product, **SCALED),
        lambda xs: 3 * product([x / 2 for x in xs]),
        False,
    ),
    "group": (
        lambda x: hvd.grouped_allreduce([x * 2, 1, x], op=hvd.Sum)[2],
        lambda xs: sum(xs),
        False,
    ),
    "broadcast": (lambda x: hvd.broadcast(x, hvd.size() - 1), lambda xs: xs[-1], True),
    "allgather": (
        lambda x: hvd.grouped_allgather([["text"], x[hvd.rank() :]])[1],
        lambda xs: tf.concat([x[rank:] for rank, x in enumerate(xs)], 0),
        True,
    ),
}


def loss(y, rank):
    return tf.reduce_sum(tf.sin(y + rank) * (rank + 1))


def inputs():
    """Small whole numbers, so that there are ties and zeros."""
    arrays = np.random.RandomState(0).randint(-1, 3, (hvd.size(), 6, 8)).astype(np.float32)
    return [tf.constant(array) for array in arrays]


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return tape.gradient(value, x, unconnected_gradients="zero")


@on(1, 2, 3, "2+1")
@pytest.mark.parametrize("case", list(CASES))
def test_gradient(case):
    collective, meaning, is_mean = CASES[case]

    def whole_loss(xs):
        return sum(loss(meaning(xs), rank) for rank in range(hvd.size()))

    def my_loss(x):
        return loss(collective(x), hvd.rank())

    expected = gradient(whole_loss, inputs())[hvd.rank()] / (hvd.size() if is_mean else 1)
    mine = inputs()[hvd.rank()]
    results = [gradient(my_loss, mine), gradient(tf.function(my_loss, autograph=False), mine)]
    with session() as s:
        x = inputs()[hvd.rank()]
        results += s.run(tf.gradients(my_loss(x), x))
    for result in results:
        assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


@on(2)
@pytest.mark.parametrize("version", [1, 2])
def test_gradient_through_nested_loops(version):
    def repeat(times, body, x):
        return tf.while_loop(lambda i, _: i < times, lambda i, x: (i + 1, body(x)), [0, x])[1]

    with control_flow(version), session() as s:
        x = tf.constant(1.0 + hvd.rank())
        y = repeat(2, lambda x: repeat(3, lambda x: hvd.allreduce(x, op=hvd.Sum), x), x)
        assert s.run([y, *tf.gradients(y, x)]) == [3 * 2**5, 2**6]


OTHER_DTYPE_CASES = {
    **{name: collective for name, (collective, _, _) in CASES.items()},
    "alltoall": hvd.alltoall,
    "alltoall with splits": lambda x: hvd.alltoall(x, [1, 2])[0],
    "reducescatter": lambda x: hvd.reducescatter(x, op=hvd.Sum, **SCALED),
}


@on(2)
@pytest.mark.parametrize("dtype, other", [("float64", "float32"), ("float32", "float64")])
def test_grad_ys_of_another_dtype(dtype, other):
    """Even ranks pass the other dtype. The result is as if all had passed the output's."""
    with session() as s:
        x, results = tf.cast(inputs()[hvd.rank()], dtype), {}
        for name, collective in OTHER_DTYPE_CASES.items():
            y = collective(x)
            results[name] = [
                tf.gradients(y, x, tf.cast(y + hvd.rank(), each))[0]
                for each in (dtype if hvd.rank() % 2 else other, dtype)
            ]
        for name, (actual, expected) in s.run(results).items():
            assert actual.dtype == dtype, name
            assert expected.any() or (name, hvd.rank()) == ("broadcast", 0), name
            assert_allclose(actual, expected, err_msg=name)
