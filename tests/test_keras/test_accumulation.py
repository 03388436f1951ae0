"""`backward_passes_per_step` in custom loops with a Keras optimizer."""

import harness.graphs  # noqa: F401 (turns on TensorFlow 1.15's eager mode)
import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf.keras as hvd
from test_keras.models import (
    IS_1,
    IS_KERAS_3,
    gradients,
    scalar,
    sgd,
)


def accumulating(passes, family="optimizers", momentum=0.0):
    plain = sgd(family, learning_rate=1.0, momentum=momentum)
    return hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=passes)


def stepper(optimizer, slopes, weights, is_traced, tape_op=None):
    """Over two ranks, a step's gradients sum to three times the slopes."""
    mine = [None if slope is None else slope * (hvd.rank() + 1.0) for slope in slopes]

    def step():
        optimizer.apply_gradients(list(zip(gradients(mine, weights, tape_op), weights)))

    return tf.function(step, autograph=False) if is_traced else step


@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_one_optimizer_for_two_models(is_traced):
    a, b, optimizer = scalar("a"), scalar("b"), accumulating(2)
    if not IS_1:
        optimizer.build([a, b])
    steps = [stepper(optimizer, [1], [a], is_traced), stepper(optimizer, [10], [b], is_traced)]
    for step in steps * 2:
        step()
    assert (a.numpy(), b.numpy()) == (-6, -60)


@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_two_losses_on_one_weight_of_which_a_tape_reduces_one(is_traced):
    weight, optimizer = scalar(), accumulating(3)
    first = stepper(optimizer, [1], [weight], is_traced, hvd.Sum)
    for step in [first, stepper(optimizer, [10], [weight], is_traced)] * 3:
        step()
    assert weight.numpy() == -99


@pytest.mark.skipif(IS_1 or IS_KERAS_3, reason="only Keras 2 has compute_gradients")
@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("passes, expected", [(2, -33 * (1 + 1.5 + 1.75)), (3, -36 * 1.5 - 63)])
def test_two_losses_that_are_computed_before_either_is_applied(is_traced, passes, expected):
    weight, optimizer = scalar(), accumulating(passes, momentum=0.5)
    losses = [lambda s=slope: weight * s * (hvd.rank() + 1.0) for slope in (1, 10)]

    def step():
        for ((grad, _),) in [optimizer.compute_gradients(loss, [weight]) for loss in losses]:
            optimizer.apply_gradients([(tf.clip_by_value(grad, -100, 100), weight)])

    step = tf.function(step, autograph=False) if is_traced else step
    for _ in range(3):
        step()
    assert weight.numpy() == expected


@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_weight_that_only_some_passes_use(is_traced):
    weights, optimizer = [scalar("a"), scalar("b")], accumulating(2, momentum=0.5)
    both, one = (stepper(optimizer, slopes, weights, is_traced) for slopes in ([1, 10], [1, None]))
    both(), one()
    assert [each.numpy() for each in weights] == [-6, -30]
    one(), one()
    assert [each.numpy() for each in weights] == [-15, -30]  # momentum has not moved it


@on(2)
def test_a_traced_step_that_cannot_know_a_later_steps_weight_is_warned_of():
    weights, optimizer = [scalar("a"), scalar("b")], accumulating(2)
    stepper(optimizer, [1, None], weights, True)()
    with pytest.warns(UserWarning, match="'b' has a gradient in this step, but none"):
        stepper(optimizer, [1, 10], weights, True)()
    assert [each.numpy() for each in weights] == [-6, -30]


@on(2)
def test_the_step_that_finds_the_data_at_its_end_is_no_pass():
    weight, optimizer = scalar(), accumulating(2)

    @tf.function(autograph=False)
    def step(batches):
        optimizer.apply_gradients(list(zip(gradients([next(batches)], [weight]), [weight])))

    for epoch in range(1, 4):
        batches = iter(tf.data.Dataset.from_tensor_slices([hvd.rank() + 1.0] * 4))
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                step(batches)
        assert weight.numpy() == -12 * epoch
