"""`backward_passes_per_step` in custom loops with a Keras optimizer."""

import harness.graphs  # noqa: F401 (turns on TensorFlow 1.15's eager mode)
import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf.keras as hvd
from test_keras.models import (
    FAMILIES,
    IS_1,
    IS_KERAS_3,
    adam,
    gradients,
    keras,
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

    if not is_traced:  # nothing says which pass a clipped eager gradient belongs to
        with pytest.raises(ValueError, match="cannot know which pass"):
            step()
        return
    step = tf.function(step, autograph=False)
    for _ in range(3):
        step()
    assert weight.numpy() == expected


@pytest.mark.skipif(IS_1 or IS_KERAS_3, reason="only Keras 2 has compute_gradients")
@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_an_update_whose_gradients_are_clipped_to_zero_is_an_update(is_traced):
    weight, optimizer = scalar(), accumulating(2, momentum=0.5)

    def compute():
        return optimizer.compute_gradients(lambda: weight * (hvd.rank() + 1.0), [weight])[0][0]

    compute = tf.function(compute, autograph=False) if is_traced else compute
    for limit in (100, 0):
        compute()  # only the last pass of an update needs to be applied
        optimizer.apply_gradients([(tf.minimum(compute(), limit), weight)])
    assert weight.numpy() == -9


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_traced", [False, True])
def test_the_rule_counts_updates_and_a_schedule_counts_passes(family, is_traced):
    has_average = not IS_1 and family != "legacy"
    averaging = dict(use_ema=True, ema_overwrite_frequency=2) if has_average else {}

    def rule(boundary):
        rate = keras.optimizers.schedules.PiecewiseConstantDecay([boundary], [0.1, 0.01])
        return adam(family, learning_rate=rate, **averaging)

    weight, alone, plain = scalar(), scalar(), rule(0)
    weight.assign(1.0), alone.assign(1.0)
    optimizer = hvd.DistributedOptimizer(rule(4), op=hvd.Sum, backward_passes_per_step=4)
    step = stepper(optimizer, [1], [weight], is_traced)
    for update in range(1, 4):
        step(), step(), step()
        if has_average and update == 1:
            optimizer.finalize_variable_values([weight])  # as at the end of a short `fit`
            assert weight.numpy() == 1
        step()
        plain.apply_gradients([(tf.constant(12.0), alone)])
        assert weight.numpy() == pytest.approx(alone.numpy(), 1e-6)
        assert optimizer.iterations.numpy() == 4 * update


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
@pytest.mark.parametrize("is_traced", [False, True])
def test_being_used_is_not_guessed_from_the_sum(is_traced):
    weights, optimizer = [scalar(name) for name in "abc"], accumulating(2, momentum=0.5)
    every, zero, one = (
        stepper(optimizer, slopes, weights, is_traced)
        for slopes in ([1, 10, 100], [1, 0, None], [1, None, None])
    )
    every(), every(), zero(), one()
    assert [each.numpy() for each in weights] == [-15, -90, -600]  # momentum moves only b


@on(2)
def test_a_weight_that_one_rank_used_is_updated_on_all():
    weights, optimizer = [scalar("a"), scalar("b")], accumulating(2)
    for slope in (10, 10, 10 if hvd.rank() else None, None):
        stepper(optimizer, [1, slope], weights, False)()
    assert [each.numpy() for each in weights] == [-12, -80]


@on(2)
def test_a_traced_step_ends_an_update_with_weights_that_later_steps_use():
    weights, optimizer = [scalar(name) for name in "abc"], accumulating(2)
    first, every, some = (
        stepper(optimizer, slopes, weights, True)
        for slopes in ([1, None, None], [1, 10, 100], [1, 10, None])
    )
    first(), first(), every(), first()
    assert [each.numpy() for each in weights] == [-12, -30, -300]
    some()
    with pytest.raises(tf.errors.InvalidArgumentError, match="traced without knowing which"):
        first()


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


@pytest.mark.skipif(IS_1 or IS_KERAS_3, reason="only Keras 2 has compute_gradients")
@on(2)
def test_partly_accumulated_gradients_are_refused_under_xla():
    weights, optimizer = [scalar(), scalar()], accumulating(2)
    pairs = optimizer.compute_gradients(lambda: weights[0] + weights[1], weights)

    @tf.function(jit_compile=True)
    def apply(grads):
        optimizer.apply_gradients(zip(grads, weights))

    with pytest.raises(tf.errors.InvalidArgumentError, match="either all gradients that are"):
        apply([pairs[0][0] + 0, tf.constant(1.0 + hvd.rank())])
