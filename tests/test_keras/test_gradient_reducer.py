"""A Keras optimizer reduces each gradient exactly once, wherever it comes from."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import harness.graphs  # noqa: F401 (turns on TensorFlow 1.15's eager mode)
import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import (
    FAMILIES,
    IMAGES,
    IS_1,
    IS_KERAS_3,
    assert_same_weights,
    build,
    fit,
    gradients,
    loss_scaled,
    scalar,
    sgd,
)


def summing(family="optimizers", **options):
    plain = sgd(family, learning_rate=1.0, momentum=0.0)
    return hvd.DistributedOptimizer(plain, **{"op": hvd.Sum, **options})


def traced(function):
    return tf.function(function, autograph=False)


@pytest.mark.legs("tf2.15")
@on(2)
@pytest.mark.parametrize("reducer", ["optimizer", "tape", "script"])
@pytest.mark.parametrize("parts_traced", ["", "compute", "apply", "compute apply", "step"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_custom_loop_that_scales_gradients(reducer, parts_traced, passes):
    # Nothing connects the script's allreduce to a variable, so it is followed only in one graph.
    op = hvd.Average if reducer == "script" and parts_traced != "step" else hvd.Sum
    weight, optimizer = scalar(), summing(op=op, backward_passes_per_step=passes)

    def compute():
        (grad,) = gradients([hvd.rank() + 1.0], [weight], op if reducer == "tape" else None)
        return 2 * (hvd_tf.allreduce(grad, op=op) if reducer == "script" else grad)

    def apply(grad):
        optimizer.apply_gradients([(grad, weight)])

    def step():
        apply(compute())

    compute, apply, step = (
        traced(each) if each.__name__ in parts_traced else each for each in (compute, apply, step)
    )
    for _ in range(4):
        step()
    assert weight.numpy() == (-24 if op == hvd.Sum else -12)


@on(2)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("is_tape_traced", [False, True])
def test_a_gradient_that_was_never_applied_does_not_stand_for_later_ones(op, is_tape_traced):
    weight, optimizer = scalar(), summing(op=op)
    slopes = [hvd.rank() + 1.0]

    def probe():
        return gradients(slopes, [weight], op)

    def apply(grad):
        optimizer.apply_gradients([(grad * 1, weight)])

    (reduced,) = (traced(probe) if is_tape_traced else probe)()
    (local,) = gradients(slopes, [weight])
    apply(local)
    traced(lambda: apply(*gradients(slopes, [weight])))()
    either = traced(apply)
    either(local), either(reduced), apply(reduced)
    assert weight.numpy() == 5 * (-3 if op == hvd.Sum else -1.5)


@pytest.mark.skipif(IS_1, reason="test_optimizer.py has 1.15's fit")
@on(2)
def test_fit_after_a_traced_tape():
    whole, shared = build(sgd()), build(hvd.DistributedOptimizer(sgd()))

    @tf.function
    def probe():
        with hvd_tf.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = shared(IMAGES)[:, 0]
        return tape.gradient(loss, shared.trainable_weights)

    probe()
    fit(whole, False), fit(shared, True)
    assert_same_weights(shared, whole)


@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_gradients_that_are_equal_by_chance_are_summed_or_warned_of(is_traced):
    weight, optimizer = scalar(), summing()

    def step(tape_op):
        optimizer.apply_gradients([(gradients([1.0], [weight], tape_op)[0] * 1, weight)])

    step = traced(step) if is_traced else step
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(hvd.Sum), step(None)
    assert weight.numpy() == -4
    assert sum("the same by chance" in str(each.message) for each in caught) == (not is_traced)


@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_sparse_local_and_unreduced_gradients_in_one_call(is_traced):
    table, own, plain = tf.Variable(tf.zeros([3])), tf.Variable(0.0), tf.Variable(0.0)
    optimizer, slope = summing(FAMILIES[-1]), hvd.rank() + 1.0

    def compute():
        with hvd_tf.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = (tf.gather(table, [hvd.rank()]) + own) * slope
        tape.register_local_source(own)
        rows, grad = tape.gradient(loss, [table, own])
        return [rows.values * 1, rows.indices, grad * 1, *gradients([slope], [plain])]

    def apply(values, indices, *rest):
        grads = [tf.IndexedSlices(values, indices, tf.constant([3])), *rest]
        optimizer.apply_gradients(zip(grads, [table, own, plain]))

    (traced(apply) if is_traced else apply)(*compute())
    assert_array_equal(table.numpy(), [-1, -2, 0])
    assert (own.numpy(), plain.numpy()) == (-slope / 2, -3)


@pytest.mark.skipif(IS_1 or IS_KERAS_3, reason="only Keras 2's minimize takes a tape")
@on(2)
def test_minimize_with_a_distributed_tape():
    weight = scalar()
    with hvd_tf.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
        loss = weight * (hvd.rank() + 1.0)
    summing().minimize(loss, [weight], tape=tape)
    assert weight.numpy() == -3


@on(2)
def test_a_loss_scaler_sees_a_plain_tapes_overflow_on_every_rank():
    weight, optimizer = scalar(), loss_scaled(summing())
    for slope in [np.inf if hvd.rank() == 1 else 1.0, 1.0]:
        optimizer.apply_gradients(zip(gradients([slope], [weight]), [weight]))
    assert weight.numpy() == (-2 / 2**14 if IS_KERAS_3 else -2)  # Keras 3 unscales by itself


@on(2)
@pytest.mark.parametrize("named", ["wrapper", "tape", *["optimizer"] * (not IS_1)])
def test_names_keep_two_threads_models_apart(named):
    arrived = threading.Event()

    def train(name, slope, is_first):
        weight = scalar()
        plain = sgd(
            learning_rate=1.0, momentum=0.0, **({"name": name} if named == "optimizer" else {})
        )
        optimizer = hvd.DistributedOptimizer(plain, name if named == "wrapper" else None)
        with tf.GradientTape() as tape:
            loss = weight * slope * (hvd.rank() + 1.0)
        if named == "tape":
            tape = hvd_tf.DistributedGradientTape(tape, name=name)
        # The first thread is still waiting for its peer when the second one sets off.
        threading.Timer(0.2, arrived.set).start() if is_first else arrived.wait()
        optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight]))
        return weight.numpy()

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(train, ["a", "b"], [1.0, 10.0], [hvd.rank() == 0, hvd.rank() == 1])
    assert list(results) == [-1.5, -15]
