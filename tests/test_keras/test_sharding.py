"""A sharded Keras optimizer matches one process on the whole batch, in its weights and state."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import forget_graph, on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._tensorflow.ops import shares
from test_keras import models
from test_keras.models import FAMILIES, IS_1, IS_KERAS_3, adam, environment, fit, keras, sgd

assert environment
needs_eager = pytest.mark.skipif(IS_1, reason="this job runs in graph mode")
RULES = {
    "SGD": dict(learning_rate=0.1),
    "Adadelta": dict(learning_rate=1.0, epsilon=1e-4),
    "Adagrad": dict(learning_rate=0.1),
    "Adam": dict(epsilon=1e-4, amsgrad=True),
    "AdamW": dict(epsilon=1e-4, weight_decay=0.5),
    "Adamax": dict(epsilon=1e-4),
    "Ftrl": dict(learning_rate=0.1),
    "Lion": dict(),
    "Nadam": dict(epsilon=1e-4),
    "RMSprop": dict(epsilon=1e-4, centered=True),
}


def module_of(family):
    return keras.optimizers.legacy if family == "legacy" else keras.optimizers


def sharded(optimizer, **options):
    return hvd_tf.DistributedOptimizer(optimizer, sharded=True, **options)


def build(optimizer, constraint=None, **options):
    """Its middle layer and its last are large enough to be split."""
    middle = keras.layers.Dense(131, "tanh", name="wide", kernel_constraint=constraint)
    return models.build(optimizer, middle=middle, **options)


def state_of(weights, optimizer):
    inner = getattr(optimizer, "inner_optimizer", getattr(optimizer, "_optimizer", optimizer))
    listed = inner.variables if isinstance(inner.variables, list) else inner.variables()
    arrays = [each for each in [*weights, *listed] if len(each.shape)]
    return keras.backend.batch_get_value(arrays) if IS_1 else [each.numpy() for each in arrays]


def assert_same_state(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected):
        assert_allclose(a, b, 1e-4, 1e-5, equal_nan=False)
    assert len(set(hvd_tf.allgather_object(b"".join(x.tobytes() for x in actual)))) == 1


def assert_same_models(*both):
    assert_same_state(*(state_of(model.weights, model.optimizer) for model in both))


def is_shared(variable):
    return "_hvd_tf_share" in vars(getattr(variable, "_value", variable))


def assert_fits_alike(make, wrap=sharded, passes=1, **options):
    actual, expected = build(wrap(make()), **options), build(make(), **options)
    fit(actual, True, passes)
    fit(expected, False)
    assert_same_models(actual, expected)
    assert is_shared(actual.get_layer("wide").kernel) == (hvd.size() > 1)


@on(1, 2)
@pytest.mark.parametrize("family", FAMILIES)
def test_fit_matches_one_process(family):
    with mock.patch.object(shares, "reduce", wraps=shares.reduce) as reduce_shares:
        assert_fits_alike(lambda: adam(family), constraint=keras.constraints.MaxNorm(0.15))
    assert reduce_shares.called == (hvd.size() > 1)  # nothing here needs whole gradients


@on("2+1")
@pytest.mark.legs("latest")
def test_fit_on_two_hosts():
    assert_fits_alike(adam)


@needs_eager
@on(2)
@pytest.mark.legs("latest")
def test_mixed_precision():
    """Half the batch rounds differently in float16, so the unsharded optimizer is the answer."""
    with models.mixed_precision():
        both = [build(wrap(sgd())) for wrap in (sharded, hvd.DistributedOptimizer)]
    for model in both:
        fit(model, True)
    assert_same_models(*both)
    assert is_shared(both[0].get_layer("wide").kernel)


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.legs("tf2.15", "latest")
def test_every_rule(family):
    def train(optimizer, ranks):
        random = np.random.RandomState(0)
        values = [random.randn(*shape).astype("f") for shape in ([33, 37], [3])]
        weights = [tf.compat.v1.Variable(each, use_resource=True) for each in values]
        slopes = [random.randn(2, *each.shape).astype("f")[ranks].mean(0) for each in weights]
        step = lambda: optimizer.apply_gradients(  # noqa: E731
            [(each * 0.1 + slope, each) for each, slope in zip(weights, slopes)]
        )
        if IS_1:
            op, session = step(), keras.backend.get_session()
            session.run([each.initializer for each in weights])
            step = lambda: session.run(op)  # noqa: E731
        for _ in range(3):
            step()
        return state_of(weights, optimizer)

    for name, options in RULES.items():
        make = getattr(module_of(family), name, None)
        if make:
            forget_graph()
            actual = train(sharded(make(**options)), [hvd.rank()])
            assert_same_state(actual, train(make(**options), [0, 1]))


SETTINGS = {
    "clipnorm": dict(clipnorm=0.05),
    "clipvalue": dict(clipvalue=0.003),
    "global_clipnorm": dict(global_clipnorm=0.05),
    "averages": dict(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3, weight_decay=0.1),
    "own accumulation": dict(gradient_accumulation_steps=2, loss_scale_factor=8.0),
}


@on(2)
@pytest.mark.parametrize("case", list(SETTINGS)[: 2 if IS_1 else 5 if IS_KERAS_3 else 4])
@pytest.mark.legs("tf2.15", "latest")
def test_settings(case):
    def make():
        rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
        optimizer = sgd(learning_rate=rate, **SETTINGS[case])
        if case == "averages":
            optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    assert_fits_alike(make)


@on(2)
@pytest.mark.legs("latest")
def test_backward_passes():
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    assert_fits_alike(sgd, lambda optimizer: sharded(optimizer, **options), passes=2)


@needs_eager
@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_all_ranks_skip_a_step_that_overflows_in_one_share(family):
    weight = tf.Variable(np.zeros(2000, "f"))
    optimizer = sharded(models.loss_scaled(sgd(family, learning_rate=1.0)))
    for last in (np.inf, 1.0):
        grad = np.ones(2000, "f")
        grad[-1] = last if hvd.rank() == 0 else 1.0
        optimizer.apply_gradients([(tf.constant(grad), weight)])
    assert_allclose(weight.numpy(), -(2.0**-14 if IS_KERAS_3 else 1.0))


@needs_eager
@on(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.legs("latest")
def test_an_embedding_and_a_distributed_tape_in_a_function(family):
    def train(optimizer, wrap, ranks):
        table, kernel = (tf.Variable(np.ones(shape, "f")) for shape in ([40, 50], [50, 30]))

        @tf.function(autograph=False)
        def step(rows):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(tf.matmul(tf.gather(table, rows), kernel)))
            grads = wrap(tape).gradient(loss, [table, kernel])
            optimizer.apply_gradients(zip(grads, [table, kernel]))

        for i in range(3):
            step(tf.constant([i + 5 * rank for rank in ranks]))
        return state_of([table, kernel], optimizer)

    expected = train(sgd(family), lambda tape: tape, [0, 1])
    for wrap in (lambda tape: tape, hvd_tf.DistributedGradientTape):
        assert_same_state(train(sharded(sgd(family)), wrap, [hvd.rank()]), expected)


@on(2)
@pytest.mark.legs("tf2.15", "latest")
def test_a_model_that_rank_0_saves_goes_on_plain_and_sharded(tmp_path):
    first, expected = build(sharded(adam())), build(adam())
    fit(first, True, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    path = models.save_on_rank_0(first, tmp_path / ("model.h5" if IS_1 else "model.keras"))
    alone, again = keras.models.load_model(path), keras.models.load_model(path)
    again.compile(sharded(again.optimizer), models.LOSS)
    fit(alone, False)
    fit(again, True)
    fit(expected, False, epochs=2)
    assert_same_models(alone, expected)
    assert_same_models(again, expected)


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_broadcasts_that_follow_several_updates(family):
    """The ranks' models differ until each broadcast, so the unsharded optimizer is the answer."""

    def train(wrap):
        middle = keras.layers.Dense(131, "tanh", name="wide")
        model = models.build(wrap(adam(family)), seed=hvd.rank(), middle=middle)
        restored, rows = model.get_weights(), slice(hvd.rank(), 24, 2)
        for _ in range(2):
            for _ in range(2):
                model.train_on_batch(models.IMAGES[rows], models.LABELS[rows])
            broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
            model.fit(models.IMAGES[rows], models.LABELS[rows], callbacks=[broadcast], verbose=0)
            state = state_of(model.weights, model.optimizer)
            if hvd.rank() == 0:
                model.set_weights(restored)
        return state

    assert_same_state(train(sharded), train(hvd.DistributedOptimizer))


class Normalized(keras.optimizers.SGD):
    def apply_gradients(self, pairs, **options):
        return super().apply_gradients([(g / tf.norm(g), x) for g, x in pairs], **options)


@on(2)
def test_refusals():
    others = [getattr(keras.optimizers, name, None) for name in ("Adafactor", "Lamb", "Muon")]
    for each in filter(None, [Normalized, *others]):
        with pytest.raises(ValueError, match=rf"cannot split .*\.{each.__name__}, .* Adam, "):
            hvd.DistributedOptimizer(each(), sharded=True)
    if not IS_1:
        with pytest.raises(ValueError, match="XLA cannot compile .* sharded=True"):
            fit(build(sharded(sgd()), jit_compile=True), True)
