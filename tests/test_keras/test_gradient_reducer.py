"""A Keras optimizer reduces each gradient exactly once, wherever it comes from."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import harness.graphs  # noqa: F401 (turns on TensorFlow 1.15's eager mode)
import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._tensorflow.training import repeated_rows
from test_keras.models import (
    FAMILIES,
    IMAGES,
    IS_1,
    IS_KERAS_3,
    adam,
    assert_same_weights,
    build,
    fit,
    gradients,
    loss_scaled,
    scalar,
    sgd,
)

REFUSALS = (ValueError, tf.errors.InvalidArgumentError)  # of an eager step, and of a graph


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
    # Only a graph leads from a changed gradient back to the script's allreduce.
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
def test_gradients_that_are_equal_by_chance_are_summed(is_traced):
    weight, optimizer = scalar(), summing()

    def step(tape_op):
        optimizer.apply_gradients([(gradients([1.0], [weight], tape_op)[0] * 1, weight)])

    step = traced(step) if is_traced else step
    step(hvd.Sum), step(None)
    assert weight.numpy() == -4


@on(2)
@pytest.mark.parametrize("parts_traced", ["", "apply", "step"])
def test_a_gradient_that_the_script_summed_and_clipped_is_not_summed_again(parts_traced):
    weight, optimizer = tf.Variable([0.0, 0.0]), summing()

    def apply(grad):
        optimizer.apply_gradients([(grad, weight)])

    def step():
        (grad,) = gradients([hvd.rank() + 1.0], [weight])
        apply(tf.clip_by_value(hvd_tf.allreduce(grad, op=hvd.Sum), 0, 2.5))

    if parts_traced == "step":
        traced(step)()
    else:  # only a graph leads from the gradient back to the allreduce
        apply = traced(apply) if parts_traced else apply
        with pytest.raises(REFUSALS, match="cannot know whether these gradients have been summed"):
            step()
    assert_array_equal(weight.numpy(), [-2.5 if parts_traced == "step" else 0] * 2)


@on(2)
def test_a_sum_for_the_log_does_not_stand_for_a_gradient():
    weights, optimizer = [scalar("a"), scalar("b")], summing()
    hvd_tf.allreduce(1.0, op=hvd.Sum)
    optimizer.apply_gradients(zip(gradients([hvd.rank() + 1.0, 0.0], weights), weights))
    assert [each.numpy() for each in weights] == [-3, 0]


@on(2)
@pytest.mark.parametrize("reducer", ["script", "tape"])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_gradient_that_was_summed_over_another_set_is_reduced(reducer, op):
    sets = [hvd.add_process_set([rank]) for rank in range(2)]
    weight, optimizer, own = scalar(), summing(op=op), sets[hvd.rank()]

    def step(factor):
        with tf.GradientTape() as tape:
            loss = weight * (hvd.rank() + 1.0)
        if reducer == "tape":
            tape = hvd_tf.DistributedGradientTape(tape, op=hvd.Sum, process_set=own)
        grad = tape.gradient(loss, weight)
        if reducer == "script":
            grad = hvd_tf.allreduce(grad, op=hvd.Sum, process_set=own)
        optimizer.apply_gradients([(grad * factor if factor else grad, weight)])

    try:
        step(None), step(2), traced(step)(4)
    finally:
        list(map(hvd.remove_process_set, sets))
    assert weight.numpy() == 7 * (-3 if op == hvd.Sum else -1.5)


@on(2)
def test_a_sum_of_reduced_and_local_gradients_is_refused():
    weight, optimizer = scalar(), summing()

    def step(slope):
        both = gradients([2.0], [weight], hvd.Sum) + gradients([slope], [weight])
        optimizer.apply_gradients([(sum(both), weight)])

    # TensorFlow 1.15 does not name a tape's ops, so only the values show it there.
    error = tf.errors.InvalidArgumentError if IS_1 else ValueError
    with pytest.raises(error, match="mixes reduced and local ones"):
        traced(step)(tf.constant(3.0 + hvd.rank()))


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rule", ["sgd", "adam", "clipping sgd"])
def test_repeated_rows_are_merged_only_where_that_changes_nothing(family, rule):
    def train(wrap, ids):
        table = tf.Variable(tf.ones([3, 2]))
        make = adam if rule == "adam" else sgd
        optimizer = wrap(make(family, **({"clipnorm": 0.1} if "clipping" in rule else {})))

        def loss():
            return tf.reduce_mean(tf.gather(table, ids) ** 2)

        if IS_KERAS_3:
            with tf.GradientTape() as tape:
                value = loss()
            optimizer.apply_gradients([(tape.gradient(value, table), table)])
        else:
            optimizer.minimize(loss, [table])
        return table.numpy()

    ids = [[0, 0, 0, 1], [0, 0, 2, 2]]
    with mock.patch.object(repeated_rows, "merged", wraps=repeated_rows.merged) as merged:
        shared = train(hvd.DistributedOptimizer, ids[hvd.rank()])
    assert_allclose(shared, train(lambda plain: plain, ids), 1e-6)
    assert merged.called == (rule == "sgd" or (rule == "adam" and not IS_KERAS_3))


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_libraries_that_look_for_horovod_find_it(family):
    """tensorflow-recommenders-addons then gives its tables to register_local_var."""
    optimizer = summing(family)
    assert "horovod._keras" in str(optimizer) and hasattr(optimizer, "register_local_var")
    assert type(optimizer).__module__ == type(sgd(family)).__module__  # which saved files hold


@pytest.mark.skipif(IS_1 or IS_KERAS_3, reason="the library supports only Keras 2")
@on(2)
def test_a_librarys_table_must_be_local():
    table, optimizer = tf.Variable([1.0], shape=[None]), summing()
    optimizer.apply_gradients = lambda pairs: None  # as DynamicEmbeddingOptimizer replaces it

    def compute():
        return optimizer.compute_gradients(lambda: table * (hvd.rank() + 1.0), [table])[0][0]

    with pytest.raises(ValueError, match="has no fixed rows"):
        compute()
    optimizer.register_local_var(table)
    assert_array_equal(compute(), [(hvd.rank() + 1) / 2])
    rows = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0]))
    with pytest.raises(ValueError, match="has no fixed rows"):
        summing().apply_gradients([(rows, tf.Variable(tf.zeros([0, 2])))])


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


@pytest.mark.legs("latest")
@on(2)
def test_two_threads_whose_models_have_the_same_names_are_refused():
    def train(optimizer):
        weight = scalar()
        optimizer.apply_gradients(zip(gradients([hvd.rank() + 1.0], [weight]), [weight]))
        return weight.numpy()

    first, second = (hvd.DistributedOptimizer(sgd(learning_rate=1.0)) for _ in "ab")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, first).result() == -1.5
        with pytest.raises(ValueError, match="both have a gradient named 'w'"):
            train(second)
    assert train(second) == -1.5  # the other thread has ended
