"""A v1 optimizer with backward_passes_per_step."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, session, v1
from harness.ranks import on

import hvd_tf as hvd


def two_passes(**options):
    """With a rate of -1, a weight is the sum of the gradients that were applied."""
    sgd = v1.train.GradientDescentOptimizer(-1.0)
    return hvd.DistributedOptimizer(sgd, backward_passes_per_step=2, **options)


def one_on_average():
    return 0.5 + hvd.rank()


def initialize(s):
    s.run([v1.global_variables_initializer(), v1.local_variables_initializer()])


def in_a_branch(optimizer, grad, weight):
    def apply():
        return tf.group(optimizer.apply_gradients([(grad * 1, weight)]))

    return tf.cond(tf.math.is_finite(grad), apply, tf.no_op)


WAYS_TO_APPLY = {
    "as computed": lambda optimizer, grad, w: optimizer.apply_gradients([(grad, w)]),
    "clipped": lambda optimizer, grad, w: optimizer.apply_gradients([(tf.minimum(grad, 99), w)]),
    "in a branch": in_a_branch,
    "by another optimizer": lambda _, grad, w: two_passes().apply_gradients([(grad, w)]),
}


@on(2)
@pytest.mark.parametrize("way", WAYS_TO_APPLY)
def test_two_losses_on_one_weight(way):
    with control_flow(2), session() as s:
        weight, optimizer = v1.Variable(0.0, use_resource=True), two_passes()
        pairs = [optimizer.compute_gradients(weight * k * one_on_average())[0] for k in (1, 10)]
        steps = [WAYS_TO_APPLY[way](optimizer, *pair) for pair in pairs]
        initialize(s)
        seen = [(s.run(steps[i]), s.run(weight))[1] for i in (0, 1, 0, 1, 0, 0, 1, 1)]
        assert seen == [0, 0, 2, 22, 22, 24, 24, 44]


@on(2)
def test_gradients_of_two_losses_in_one_step():
    with session() as s:
        weight, optimizer = v1.Variable(0.0), two_passes()
        a, b = (optimizer.compute_gradients(weight * k * one_on_average())[0][0] for k in (1, 10))
        step = optimizer.apply_gradients([(a + b, weight)])
        initialize(s)
        assert [(s.run(step), s.run(weight))[1] for _ in range(4)] == [0, 22, 22, 44]
        s.run(a)
        with pytest.raises(tf.errors.InvalidArgumentError, match="different number of passes"):
            s.run(step)
        assert s.run(weight) == 44


@on(2)
def test_two_optimizers_that_share_one_count_of_passes():
    with session() as s:
        a, b = v1.Variable(0.0), v1.Variable(0.0)
        first, second = two_passes().compute_gradients((a + 10 * b) * one_on_average())
        steps = [two_passes().apply_gradients([first])]
        with pytest.warns(UserWarning, match=r"test_accumulation.py:\d+ share their count"):
            steps.append(two_passes().apply_gradients([second]))
        initialize(s)
        assert [(s.run(steps), s.run([a, b]))[1] for _ in range(2)] == [[0, 0], [2, 20]]


@on(2)
def test_gradients_from_elsewhere_are_applied_on_every_run():
    with session() as s:
        weight, optimizer = v1.Variable(0.0), two_passes()
        accumulated = optimizer.minimize(weight * one_on_average())
        grad = hvd.allreduce(tf.gradients(weight * 10 * one_on_average(), weight)[0])
        direct = optimizer.apply_gradients([(grad, weight)])
        initialize(s)
        seen = [(s.run(op), s.run(weight))[1] for op in (direct, accumulated, direct, accumulated)]
        assert seen == [10, 10, 20, 22]


@on(2)
def test_gradients_that_are_fetched_and_fed_back():
    with session() as s:
        weight, optimizer = v1.Variable(0.0), two_passes()
        ((grad, _),) = optimizer.compute_gradients(weight * one_on_average())
        fed = v1.placeholder(tf.float32, [])
        step = optimizer.apply_gradients([(fed, weight)])
        initialize(s)
        seen = [(s.run(step, {fed: s.run(grad)}), s.run(weight))[1] for _ in range(4)]
        assert seen == [0, 2, 2, 4]


@on(1, 2)
@pytest.mark.parametrize("resource", [False, True])
def test_the_run_that_ends_an_epoch_is_no_pass(resource):
    with session() as s:
        batches = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices([1.0] * 4))
        weight, needs_no_data = (v1.Variable(0.0, use_resource=resource) for _ in range(2))
        global_step = v1.train.get_or_create_global_step()
        step = two_passes().minimize(weight * batches.get_next() + needs_no_data, global_step)
        initialize(s)
        for total in (4, 8, 12, 16):
            s.run(batches.initializer)
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while True:
                    s.run(step)
            assert s.run([weight, needs_no_data, global_step]) == [total] * 3


@on(2)
def test_a_loss_scale_that_changes_between_passes():
    with session() as s:
        weight, slope = v1.Variable(0.0, use_resource=True), v1.placeholder(tf.float32, [])
        scale = v1.train.experimental.DynamicLossScale(4, increment_period=1)
        scaler = v1.train.experimental.MixedPrecisionLossScaleOptimizer(two_passes(), scale)
        step = scaler.minimize(weight * slope * one_on_average())
        initialize(s)
        for value in (1, 10, np.inf if hvd.rank() else 1, 1, 100, 1000):
            s.run(step, {slope: value})
        assert s.run([weight, scale()]) == [1111, 64]
