"""`model.fit` with a DistributedOptimizer matches one process on the whole batch."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import (
    BATCH,
    FAMILIES,
    IMAGES,
    IS_1,
    IS_KERAS_3,
    LOSS,
    STEPS,
    adam,
    assert_same_weights,
    build,
    callbacks,
    fit,
    gradients,
    keras,
    loss_scaled,
    mixed_precision,
    scalar,
    sgd,
    value_of,
)
from test_keras.models import environment as environment


@on(2, "2+1")
@pytest.mark.parametrize("family", FAMILIES)
def test_fit_from_different_weights_with_clipping(family):
    whole = build(sgd(family, clipnorm=0.1))
    plain = fit(whole, False).history
    optimizer = hvd.DistributedOptimizer(sgd(family, clipnorm=0.1))
    assert isinstance(optimizer, type(sgd(family))) and type(optimizer).__name__ == "SGD"
    shared = build(optimizer, seed=hvd.rank())
    start = callbacks.BroadcastGlobalVariablesCallback(0)
    history = fit(shared, True, callbacks=[start, callbacks.MetricAverageCallback()]).history
    assert_same_weights(shared, whole)
    assert_allclose(history["loss"], plain["loss"], rtol=1e-5)
    assert start.broadcast_done


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_accumulation(family):
    whole = build(sgd(family))
    fit(whole, False)
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    shared = build(hvd_tf.DistributedOptimizer(sgd(family), **options))
    fit(shared, True, passes=2)
    assert_same_weights(shared, whole)
    assert value_of(shared.optimizer.iterations) == 2 * STEPS


@on(2)
@pytest.mark.parametrize("passes", [1, 2])
def test_mixed_precision_when_one_rank_overflows(passes):
    images = IMAGES.copy()
    images[BATCH + 1, 10] = np.inf  # in the second step, on rank 1

    def scaled(optimizer):
        return loss_scaled(optimizer) if IS_1 else optimizer  # `compile` does it later on

    options = dict(backward_passes_per_step=passes, average_aggregated_gradients=True)
    with contextlib.nullcontext() if IS_1 else mixed_precision():
        whole = build(scaled(sgd()))
        shared = build(scaled(hvd.DistributedOptimizer(sgd(), **options)))
    before = whole.get_weights()[0]
    fit(whole, False, images=images)
    fit(shared, True, passes, images)
    assert np.abs(whole.get_weights()[0] - before).max() > 3e-3
    assert_same_weights(shared, whole, 3e-4)


@on(2)
def test_local_layers_and_their_slots_stay_local():
    model = build(sgd(), seed=hvd.rank())
    optimizer = hvd.PartialDistributedOptimizer(sgd(), local_layers=model.get_layer("hidden"))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    fit(model, True)
    fit(model, True, callbacks=[callbacks.BroadcastGlobalVariablesCallback(0)], epochs=0)
    slots = optimizer.variables if IS_KERAS_3 else optimizer.variables()
    values = (
        keras.backend.batch_get_value([*model.weights, *slots])
        if IS_1
        else [x.numpy() for x in [*model.weights, *slots]]
    )
    for first, second in zip(*hvd_tf.allgather_object(values)):
        assert np.array_equal(first, second) == (first.shape not in [(64, 8), (8,)])


@on(2)
def test_a_saved_model_resumes_and_loads_without_us(tmp_path):
    path = str(tmp_path / ("model.keras" if IS_KERAS_3 else "model.h5"))
    shared, whole = build(hvd.DistributedOptimizer(sgd(FAMILIES[-1]))), build(sgd(FAMILIES[-1]))
    fit(shared, True), fit(whole, False, epochs=2)
    if hvd.rank() == 0:
        shared.save(path)
    hvd_tf.allgather_object("saved")
    assert not hasattr(keras.models.load_model(path).optimizer, "register_local_var")
    resumed = hvd.load_model(path)
    fit(resumed, True)
    assert_same_weights(resumed, whole)


@on(2)
@pytest.mark.parametrize("family, is_scaled", [(f, x) for f in FAMILIES for x in (False, True)])
def test_a_trained_optimizer_carries_on_and_its_original_stays_plain(family, is_scaled):
    whole, shared = (build(loss_scaled(adam(family)) if is_scaled else adam(family)) for _ in "ab")
    fit(whole, False, epochs=2), fit(shared, False)
    original, halfway = shared.optimizer, shared.get_weights()
    shared.compile(hvd.DistributedOptimizer(original), LOSS)
    fit(shared, True)
    assert_same_weights(shared, whole)
    assert value_of(original.iterations) == STEPS and not hasattr(original, "register_local_var")
    if hvd.rank() == 0:  # alone, and from the state that it had
        shared.set_weights(halfway)
        shared.compile(original, LOSS)
        fit(shared, False)
        assert_same_weights(shared, whole)


@pytest.mark.skipif(IS_1, reason="1.15 has no AdamW")
@on(2)
def test_exclusions_from_weight_decay_are_kept():
    def train(wrap, is_shared):
        model, optimizer = build(sgd()), keras.optimizers.AdamW(0.01, 5.0, epsilon=1e-4)
        optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])
        model.compile(wrap(optimizer), LOSS)
        fit(model, is_shared)
        return model

    assert_same_weights(train(hvd.DistributedOptimizer, True), train(lambda x: x, False))


@pytest.mark.skipif(IS_1, reason="1.15 cannot save a rate that is a function")
@on(2)
def test_a_rate_that_the_script_controls_stays_in_its_hands():
    rate, weight = tf.Variable(1.0), scalar()
    plain = sgd(
        FAMILIES[-1], learning_rate=(lambda: rate * 1) if IS_KERAS_3 else rate, momentum=0.0
    )
    optimizer = hvd.DistributedOptimizer(plain)
    rate.assign(4.0)
    optimizer.apply_gradients(zip(gradients([hvd.rank() + 1.0], [weight]), [weight]))
    assert weight.numpy() == -6


@pytest.mark.skipif(IS_1, reason="object checkpoints are for eager programs")
@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_holds_the_copys_state(family, tmp_path):
    weight, plain = scalar(), adam(family)
    plain.apply_gradients([(tf.constant(1.0), weight)])
    wrapped = hvd.DistributedOptimizer(plain)
    wrapped.apply_gradients([(tf.constant(hvd.rank() + 2.0), weight)])
    path = tf.train.Checkpoint(w=weight, o=wrapped).write(str(tmp_path / str(hvd.rank())))
    tf.train.Checkpoint(w=weight, o=plain).read(path).assert_consumed()
    states = [x.variables if IS_KERAS_3 else x.variables() for x in (plain, wrapped)]
    assert plain.iterations.numpy() == 2
    assert_array_equal(*([x.numpy() for x in state] for state in states))


@on(2)
@pytest.mark.parametrize("kind", [*FAMILIES, *["scaled"] * (not IS_1)])
def test_an_optimizer_made_from_the_config_reduces_with_the_same_options(kind):
    def make():
        return loss_scaled(sgd()) if kind == "scaled" else sgd(kind)

    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    wrapped = hvd.DistributedOptimizer(make(), **options)
    whole, shared = build(make()), build(type(wrapped).from_config(wrapped.get_config()))
    fit(whole, False), fit(shared, True, passes=2)
    assert_same_weights(shared, whole)


@on(2)
def test_bad_options():
    with pytest.warns(UserWarning, match="gradient_predivide_factor=2 needs op=Average, not Sum"):
        hvd.DistributedOptimizer(sgd(), op=hvd.Sum, gradient_predivide_factor=2)
    for options, message in [
        (dict(gradient_predivide_factor=0), "must be positive, not 0"),
        (dict(backward_passes_per_step=1.5), "not 1.5"),
        (dict(op=hvd.Adasum), "Average or Sum, not Adasum"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(), **options)
