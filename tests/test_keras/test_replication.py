"""BroadcastGlobalVariablesCallback gives every rank the root's model and optimizer."""

import contextlib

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
    LABELS,
    LOSS,
    adam,
    assert_same_weights,
    build,
    callbacks,
    fit,
    keras,
    loss_scaled,
    mixed_precision,
    save_on_rank_0,
    sgd,
)
from test_keras.models import environment as environment

FORMATS = [("optimizers", "h5" if IS_1 else "keras")]
FORMATS += [("legacy", "h5"), ("optimizers", "h5")] * ("legacy" in FAMILIES)
MADE_UP = dict(names=(None, None))


def start():
    return [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.CheckReplicasCallback(2)]


def reset_names():
    """The ranks have made different models, which would shift the names of later tests' layers."""
    keras.backend.clear_session()


def set_rate(model, rate):
    variable = model.optimizer.learning_rate
    keras.backend.set_value(variable, rate) if IS_1 else variable.assign(rate)


@on(2)
@pytest.mark.parametrize(
    "family, suffix, name", [(*FORMATS[0], None), *((*x, "mine") for x in FORMATS[-2:])]
)
def test_only_the_root_resumes(family, suffix, name, tmp_path):
    def fresh(seed):
        return build(hvd.DistributedOptimizer(adam(family), name), seed, **MADE_UP)

    reset_names()  # `first` trains with no broadcast, which would pair the names
    whole, first = build(adam(family)), fresh(0)
    for model, is_shared in [(whole, False), (first, True)]:
        fit(model, is_shared)
        set_rate(model, 0.003)  # the others start with another rate
    path = save_on_rank_0(first, tmp_path / f"model.{suffix}")
    resumed = hvd.load_model(path) if hvd.rank() == 0 else fresh(1)
    fit(whole, False), fit(resumed, True, callbacks=start())
    assert_same_weights(resumed, whole)
    reset_names()


@pytest.mark.skipif(IS_1, reason="graph mode has no custom loops")
@pytest.mark.legs("latest")
@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_only_the_root_resumes_in_a_custom_loop(is_traced, tmp_path):
    first = build(hvd.DistributedOptimizer(adam()))
    fit(first, True)
    path = save_on_rank_0(first, tmp_path / "model.keras")
    model = hvd.load_model(path) if hvd.rank() == 0 else build(adam(), seed=1)
    if hvd.rank() != 0:
        model.train_on_batch(IMAGES, LABELS)

    def broadcast():
        hvd_tf.broadcast_variables([*model.weights, *model.optimizer.variables], 0)

    (tf.function(broadcast) if is_traced else broadcast)()
    assert_same_weights(model, first, 0)
    for ours, roots in zip(model.optimizer.variables, first.optimizer.variables):
        assert_array_equal(ours.numpy(), roots.numpy())
    reset_names()


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm = hvd_tf.SyncBatchNormalization()
        self.out = keras.layers.Dense(10, "softmax")

    def call(self, x, training=None):
        return self.out(self.norm(x, training=training))


@pytest.mark.skipif(IS_1, reason="1.15 cannot save such a model")
@on(2)
def test_the_others_build_a_subclassed_model_before_their_first_step(tmp_path):
    first, other = Subclassed(), Subclassed()
    for model in (first, other):
        model.compile(hvd.DistributedOptimizer(adam()), LOSS)
    fit(first, True, callbacks=start())
    path = save_on_rank_0(first, tmp_path / "model.keras")
    loaded = hvd.load_model(path, custom_objects={"Subclassed": Subclassed})
    resumed = loaded if hvd.rank() == 0 else other
    fit(first, True), fit(resumed, True, callbacks=start())
    assert_same_weights(resumed, first)


@on(2)
@pytest.mark.parametrize("difference", ["layer name", "extra layer", "optimizer"])
def test_models_that_really_differ_are_refused(difference):
    odd = difference if hvd.rank() == 1 else None
    optimizer = keras.optimizers.RMSprop() if odd == "optimizer" else sgd()
    model = build(
        hvd.DistributedOptimizer(optimizer),
        seed=hvd.rank(),
        middle=keras.layers.Dense(8) if odd == "extra layer" else None,
        names=("other" if odd == "layer name" else "hidden", "out"),
    )
    before = model.get_weights()[0]
    with pytest.raises(tf.errors.FailedPreconditionError, match="rank 1"):
        fit(model, True, callbacks=start())
    assert_array_equal(model.get_weights()[0], before)
    reset_names()


@on(2)
def test_optimizers_with_different_options_are_refused():
    model = build(hvd.DistributedOptimizer(sgd(), backward_passes_per_step=hvd.rank() + 1))
    with pytest.raises(ValueError, match="per_step=1.*rank 1 has .*per_step=2"):
        fit(model, True, callbacks=start())


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_precision(family):
    wrap = loss_scaled if IS_1 else lambda optimizer: optimizer
    with contextlib.nullcontext() if IS_1 else mixed_precision():
        whole = build(wrap(sgd(family)))
        shared = build(wrap(hvd.DistributedOptimizer(sgd(family))), seed=hvd.rank())
    fit(whole, False), fit(shared, True, callbacks=start())
    assert_same_weights(shared, whole, 3e-4)


@pytest.mark.skipif(IS_1, reason="1.15 has no lookup layers")
@on(2)
@pytest.mark.parametrize("mode", ["multi_hot", "tf_idf"])
def test_a_lookup_layer_that_each_rank_adapted_to_its_own_data(mode):
    def lookup_model(optimizer, rank):
        lookup = keras.layers.IntegerLookup(output_mode=mode)
        lookup.adapt(np.int64([[1], [2], [2], [3], [3], [3]]) + 3 * rank)
        inputs = keras.Input([1], dtype="int64")
        dense = keras.layers.Dense(10, "softmax", kernel_initializer="zeros")
        model = keras.Model(inputs, dense(lookup(inputs)))
        model.compile(optimizer, LOSS)
        return model

    whole = lookup_model(sgd(), 0)
    shared = lookup_model(hvd.DistributedOptimizer(sgd()), hvd.rank())
    tokens = LABELS[:, None].astype(np.int64)
    fit(whole, False, images=tokens), fit(shared, True, images=tokens, callbacks=start())
    assert_same_weights(shared, whole)
