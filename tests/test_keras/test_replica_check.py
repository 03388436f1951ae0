"""A Keras optimizer compares its replicas by itself, and a join brings them up to date."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._keras.compat import optimizers
from test_keras.models import (
    FAMILIES,
    IMAGES,
    IS_1,
    LABELS,
    adam,
    build,
    callbacks,
    fit,
    keras,
    loss_scaled,
    value_of,
)
from test_keras.models import environment as environment

COMPILES = [{}] if IS_1 else [{}, {"jit_compile": True}, {"steps_per_execution": 2}]
CASES = [(FAMILIES[0], x) for x in COMPILES] + [(x, {}) for x in FAMILIES[1:]]


def are_equal(variables):
    mine = np.hstack([np.ravel(value_of(each)) for each in variables])
    return np.array_equal(*hvd_tf.allgather_object(mine))


def state(model):
    return [*model.weights, *optimizers.variables_of(model.optimizer)]


def fit_and_report(model, epochs, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, True, epochs=epochs, **options)
    return [str(each.message) for each in caught if "replicas differ" in str(each.message)]


@on(2)
@pytest.mark.parametrize("family, options", CASES, ids=str)
def test_a_forgotten_broadcast(family, options):
    model = build(hvd.DistributedOptimizer(adam(family)), hvd.rank(), **options)
    assert not fit_and_report(model, 1) and not are_equal(model.weights)
    reports = fit_and_report(model, 2)
    assert are_equal(state(model))
    assert len(reports) == (hvd.rank() == 0)
    assert all("4 of their" in each and "hidden/kernel" in each for each in reports), reports


@on(2)
@pytest.mark.legs("tf1.15", "latest")
def test_updates_are_counted_and_a_local_layer_stays():
    optimizer = hvd.DistributedOptimizer(adam(), backward_passes_per_step=2)
    model = build(optimizer, hvd.rank())
    optimizer.register_local_var(model.weights[-1])
    assert not fit_and_report(model, 3) and not are_equal(model.weights[:1])
    assert all("3 of their" in each for each in fit_and_report(model, 1))
    assert are_equal(model.weights[:-1]) and not are_equal(model.weights[-1:])


@on(2)
@pytest.mark.legs("tf1.15")
def test_it_can_be_turned_off():
    model = build(hvd.DistributedOptimizer(adam(), check_replicas=False), hvd.rank())
    assert not fit_and_report(model, 3) and not are_equal(model.weights)


@on(2)
@pytest.mark.legs("latest")
@pytest.mark.skipif(IS_1, reason="its graph would hold other keys on the root")
def test_a_root_with_a_new_optimizer_counts_like_the_others():
    def start():
        return [callbacks.BroadcastGlobalVariablesCallback(0)]

    def shift():
        model.weights[0].assign(model.weights[0] + hvd.rank())

    model = build(hvd.DistributedOptimizer(adam()))
    fit(model, True, callbacks=start())
    if hvd.rank() == 0:
        model.compile(hvd.DistributedOptimizer(adam()), model.loss)
    drift = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch or shift())
    reports = fit_and_report(model, 2, callbacks=[*start(), drift])
    assert len(reports) == (hvd.rank() == 0) and are_equal(state(model))


@on(2)
@pytest.mark.parametrize("family, is_scaled", [(x, x == FAMILIES[-1]) for x in FAMILIES])
def test_join_brings_the_early_rank_up_to_date(family, is_scaled):
    optimizer = loss_scaled(adam(family)) if is_scaled else adam(family)
    normalization = keras.layers.BatchNormalization(name="normalization")
    model = build(hvd.DistributedOptimizer(optimizer), hvd.rank(), normalization)
    start = callbacks.BroadcastGlobalVariablesCallback(0)
    start.set_model(model)
    if IS_1:
        model._make_train_function()
    start.on_train_begin()
    for steps in [(0, 3), (7, 2)]:
        for _ in range(steps[hvd.rank()]):
            model.train_on_batch(IMAGES[hvd.rank() :: 8], LABELS[hvd.rank() :: 8])
        join = hvd_tf.join()
        if not tf.executing_eagerly():
            keras.backend.get_session().run(join)
        assert are_equal(state(model))
    assert value_of(model.optimizer.iterations) == 10
