"""hvd.ShardedEmbedding in Keras, against Keras' own Embedding on the whole batch."""

import os

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow.tables import parts
from test_keras.models import (
    FAMILIES,
    IS_1,
    IS_KERAS_3,
    adam,
    callbacks,
    keras,
    loss_scaled,
    mixed_precision,
    sgd,
)
from test_keras.models import environment as environment

ROWS, BATCH = 21, 12
_random = np.random.RandomState(0)
FIRST = _random.normal(size=(ROWS, 4)).astype(np.float32)
IDS = (_random.zipf(1.3, (4 * BATCH, 3)) - 1) % ROWS
LABELS = _random.normal(size=(len(IDS), 1)).astype(np.float32)
EXTENSION = ".weights.h5" if IS_KERAS_3 else ""
eager_only = pytest.mark.legs("tf2.15", "latest")


def build(is_sharded, optimizer=None, shift=0, **options):
    kind = hvd.ShardedEmbedding if is_sharded else keras.layers.Embedding
    table = kind(ROWS, 4, keras.initializers.Constant(FIRST + shift), name="users")
    ones = keras.initializers.Constant(0.3 + shift)
    ids = keras.Input([3], dtype="int32")
    pooled = keras.layers.Flatten()(table(ids))
    model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer=ones, name="out")(pooled))
    if optimizer is not None:
        model.compile(
            hvd.DistributedOptimizer(optimizer, **options) if is_sharded else optimizer, "mse"
        )
    return model


def fit(model, is_sharded, passes=1, more=(), **options):
    rows, ranks = (
        (slice(hvd.rank(), None, hvd.size()), hvd.size()) if is_sharded else (slice(None), 1)
    )
    ours = [callbacks.BroadcastGlobalVariablesCallback(0)] * is_sharded
    size = BATCH // ranks // passes
    model.fit(
        IDS[rows], LABELS[rows], size, shuffle=False, verbose=0, callbacks=[*more, *ours], **options
    )
    return model


def assert_same(model, plain):
    ids = np.arange(ROWS).reshape(-1, 3)
    assert_allclose(
        model.predict(ids, verbose=0), plain.predict(ids, verbose=0), rtol=1e-4, atol=1e-4
    )


class Subclassed(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.table = kind(ROWS, 4, weights=[FIRST])

    def call(self, ids):
        return tf.reduce_sum(self.table(ids), 1)[:, :1]


@on(2)
def test_the_first_table_of_a_process_is_built_by_fit(tmp_path):
    """This test must stay the first, since any earlier table prepares Keras' callbacks."""
    model, path = Subclassed(hvd.ShardedEmbedding), str(tmp_path / f"{hvd.rank()}{EXTENSION}")
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    fit(model, True, more=[keras.callbacks.ModelCheckpoint(path, save_weights_only=True)])
    plain = Subclassed(keras.layers.Embedding)
    plain.predict(IDS, verbose=0)
    plain.load_weights(path)
    assert_same(model, plain)


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("clipping", [None, "clipnorm", "global_clipnorm"][: 2 if IS_1 else 3])
def test_fit(family, clipping):
    limits = {clipping: 0.5} if clipping else {}
    checked = [callbacks.CheckReplicasCallback(1)] * (clipping != "clipnorm")
    model = fit(build(True, adam(family, **limits)), True, more=checked)
    assert len(model.get_weights()[0]) in (ROWS // 2, ROWS // 2 + 1)
    assert_same(model, fit(build(False, adam(family, **limits)), False))


@on(2)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_accumulated_rows_under_a_loss_scaler(is_sharded):
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    model = build(is_sharded)
    model.compile(hvd.DistributedOptimizer(loss_scaled(sgd()), **options), "mse")
    assert_same(fit(model, True, passes=2), fit(build(False, loss_scaled(sgd())), False))


@on(2)
@eager_only
@pytest.mark.skipif(IS_1, reason="it needs eager execution")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_tape_whose_sums_are_clipped(is_traced):
    def train(is_sharded):
        model, optimizer = build(is_sharded), sgd()
        rows = slice(hvd.rank(), None, hvd.size()) if is_sharded else slice(None)
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum) if is_sharded else optimizer

        def gradients():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(IDS[rows]) - LABELS[rows]) ** 2)
            tape = hvd_tf.DistributedGradientTape(tape, op=hvd.Sum) if is_sharded else tape
            return tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 2.0)[0]

        gradients = tf.function(gradients) if is_traced else gradients
        for _ in range(3):
            optimizer.apply_gradients(zip(gradients(), model.trainable_weights))
        return model

    assert_same(train(True), train(False))


@on(2)
@eager_only
@pytest.mark.skipif(IS_1, reason="it has no such policy")
def test_mixed_precision():
    """Against a whole table on each rank, since one process overflows in other steps."""
    with mixed_precision():
        models = build(True), build(False)
        for model in models:
            model.compile(hvd.DistributedOptimizer(sgd(momentum=0.0)), "mse")
            fit(model, True, epochs=3)
    own, whole = (model.get_weights() for model in models)
    assert np.abs(whole[0] - FIRST).max() > 0.05
    rows = parts.of(models[0].weights[0]).rows
    assert_allclose(own[0], whole[0][rows], atol=2e-3)
    assert_allclose(own[1], whole[1], atol=2e-3)


def load(model, path):
    if IS_KERAS_3:
        model.optimizer.build(model.trainable_weights)
    model.load_weights(path)
    return model


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_root_alone_resumes_and_saves(family, tmp_path):
    first, second = (str(tmp_path / f"{x} {hvd.rank()}" / f"model{EXTENSION}") for x in "ab")
    for path in first, second:
        os.makedirs(os.path.dirname(path))
    plain = fit(build(False, adam(family)), False)
    plain.save_weights(first)

    model, more = build(True, adam(family), shift=1), [callbacks.MetricAverageCallback()]
    if hvd.rank() == 0:
        load(model, first)
        more.insert(0, keras.callbacks.ModelCheckpoint(second, save_weights_only=True))
    fit(model, True, more=more, validation_data=(IDS, LABELS))
    assert_same(model, fit(plain, False))
    if hvd.rank() == 0:  # the slots must be whole too
        assert_same(
            fit(load(build(False, adam(family), shift=1), second), False), fit(plain, False)
        )


@on(2)
def test_a_table_that_the_root_alone_has_loaded_does_not_predict(tmp_path):
    model, path = build(True, sgd(), shift=1), str(tmp_path / f"{hvd.rank()}{EXTENSION}")
    plain = build(False, sgd())
    plain.save_weights(path)
    if hvd.rank() == 0:
        load(model, path)
    with pytest.raises(ValueError, match="Rank 0 has restored ShardedEmbedding 'users'"):
        model.predict(IDS, verbose=0)
    assert_same(fit(model, True), fit(plain, False))  # the broadcast is still in time


@on(2)
@pytest.mark.legs("latest")
@pytest.mark.skipif(not IS_KERAS_3, reason="only its files are not TensorFlow's")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_file_that_is_stale_in_one_row(is_sharded, tmp_path):
    paths = [str(tmp_path / f"{hvd.rank()} {name}{EXTENSION}") for name in ("new", "old")]
    shift = np.float32(np.arange(ROWS) == ROWS - 1)[:, None]
    for path, first in zip(paths, [FIRST + shift, FIRST]):
        kind = hvd.ShardedEmbedding if is_sharded else keras.layers.Embedding
        model = keras.Sequential([keras.Input([3]), kind(ROWS, 4, weights=[first])])
        with hvd.saving_tables():
            model.save_weights(path)
    for root in 0, 1:  # so that once the stale rank holds the last row
        model = keras.Sequential([keras.Input([3]), hvd.ShardedEmbedding(ROWS, 4, name="users")])
        hvd.ShardedEmbedding(ROWS, 4).build([None])  # the next table's blocks lie the same way
        model.load_weights(paths[hvd.rank() != root])
        hvd_tf.broadcast_variables(model.weights, root)
        assert_allclose(model.layers[0](np.arange(ROWS)), FIRST + shift)


@on(2)
@eager_only
@pytest.mark.skipif(IS_1, reason="it needs eager execution")
def test_slots_that_are_made_after_their_restore(tmp_path):
    plain = fit(build(False, adam()), False)
    saved = tf.train.Checkpoint(model=plain, optimizer=plain.optimizer)
    model = build(True, adam(), shift=1)
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).restore(
        saved.save(str(tmp_path / str(hvd.rank()) / "model"))
    )
    assert_same(fit(model, True), fit(plain, False))


def resumed(order, optimizer, path, is_restoring):
    """A sharded model, whose optimizer goes through these stages before it is compiled."""
    model = build(True, shift=1)
    for stage in order.split():
        if stage == "wrap":
            optimizer = hvd.DistributedOptimizer(optimizer)
        elif stage == "build" and is_restoring:
            make_slots = getattr(optimizer, "build", None) or optimizer._create_all_weights
            make_slots(model.trainable_weights)
        elif stage == "restore" and is_restoring:
            tf.train.Checkpoint(model=model, optimizer=optimizer).restore(path).expect_partial()
    model.compile(optimizer, "mse")
    return model


@on(2)
@eager_only
@pytest.mark.skipif(IS_1, reason="it needs eager execution")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_root_alone", [False, True])
@pytest.mark.parametrize("order", ["restore build wrap", "build restore wrap", "restore wrap"])
def test_an_optimizer_that_is_restored_before_it_is_wrapped(order, is_root_alone, family, tmp_path):
    plain = fit(build(False, adam(family)), False)
    path = tf.train.Checkpoint(model=plain, optimizer=plain.optimizer).save(
        str(tmp_path / str(hvd.rank()) / "model")
    )
    model = resumed(order, adam(family), path, hvd.rank() == 0 or not is_root_alone)
    assert_same(fit(model, True), fit(plain, False))


@on(3)
@eager_only
@pytest.mark.skipif(IS_1, reason="it needs eager execution")
def test_a_loss_scaler_that_is_restored_before_it_is_wrapped(tmp_path):
    """From a checkpoint of one process, and then from one of this job."""
    model = plain = fit(build(False, loss_scaled(sgd())), False)
    for name in "ab":
        with hvd.saving_tables():
            saved = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
            path = None if hvd.rank() else saved.save(str(tmp_path / name))
        model = resumed("restore build wrap", loss_scaled(sgd()), path, hvd.rank() == 0)
        assert_same(fit(model, True), fit(plain, False))


@on(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_that_the_root_loads_before_it_wraps_the_optimizer(family, tmp_path):
    path, plain = str(tmp_path / f"{hvd.rank()}{EXTENSION}"), fit(build(False, adam(family)), False)
    plain.save_weights(path)
    model = build(True, shift=1)
    model.compile(adam(family), "mse")
    if hvd.rank() == 0:
        if IS_1:  # or the slots would be made only after the wrapping
            optimizers.build(model.optimizer, model.trainable_weights)
        load(model, path)
    model.compile(hvd.DistributedOptimizer(model.optimizer), "mse")
    assert_same(fit(model, True), fit(plain, False))


@on(2)
@pytest.mark.legs("latest")
@pytest.mark.skipif(not IS_KERAS_3, reason="only its files are not TensorFlow's")
def test_a_lookup_after_the_root_has_loaded_a_file_that_it_cannot_read_again(tmp_path):
    model, path = build(True, shift=1), str(tmp_path / f"{hvd.rank()}.keras")
    build(False).save(path)
    if hvd.rank() == 0:
        model.load_weights(path)
    with pytest.raises(ValueError, match="'users' .* rank 1 has not. Load this kind of file"):
        model(IDS)
    model.load_weights(path)
    assert_allclose(model(IDS), build(False)(IDS), atol=1e-5)


@on(2)
def test_saves_that_would_miss_a_part(tmp_path):
    model, path = build(True, sgd()), tmp_path / f"{hvd.rank()}{EXTENSION}"
    path.write_text("an earlier checkpoint")
    with pytest.raises(ValueError, match="only a part of ShardedEmbedding 'users'"):
        model.save_weights(str(path))
    assert path.read_text() == "an earlier checkpoint"
    more = [keras.callbacks.ModelCheckpoint(str(tmp_path / "model.h5"))] * (hvd.rank() == 0)
    with pytest.raises(ValueError, match="'users' cannot be saved to .*model.h5"):
        fit(model, True, more=more)
    with pytest.raises(ValueError, match="'users' cannot go with the old HDF5"):
        keras.models.save_model(model, str(tmp_path / f"{hvd.rank()}.h5"))


@on(2)
@eager_only
@pytest.mark.skipif(IS_1, reason="its export needs a session")
def test_an_export_holds_the_whole_table(tmp_path):
    model, path = fit(build(True, sgd()), True), str(tmp_path / f"model{EXTENSION}")
    expected = model.predict(IDS, verbose=0)
    with hvd.saving_tables():
        if hvd.rank() == 0:
            model.save_weights(path)
            if IS_KERAS_3:
                model.save(tmp_path / "model.keras")
    if hvd.rank() == 0:
        with hvd.whole_tables():
            whole = build(True)
        whole.load_weights(path)
        whole.export(str(tmp_path / "served"))
        assert b"HvdTf" not in (tmp_path / "served" / "saved_model.pb").read_bytes()
        served = tf.saved_model.load(str(tmp_path / "served"))
        assert_allclose(served.serve(tf.constant(IDS, tf.int32)), expected, atol=1e-5)
    if hvd.rank() == 0 and IS_KERAS_3:
        loaded = keras.models.load_model(tmp_path / "model.keras")
        assert type(loaded.get_layer("users")) is keras.layers.Embedding
        assert_allclose(loaded.predict(IDS, verbose=0), expected, atol=1e-5)


@on(2)
def test_ranks_that_do_different_things_are_told():
    model = build(True, sgd())
    with pytest.raises(ValueError, match="begins to evaluate while rank 1 ends an epoch.*'users'"):
        fit(model, True, validation_data=None if hvd.rank() else (IDS, LABELS))


@on(2)
def test_an_evaluation_with_an_empty_share_is_refused_by_name():
    model, rows = build(True, sgd()), slice(0 if hvd.rank() else BATCH)
    with pytest.raises(ValueError, match="Rank 1 has no examples .* ShardedEmbedding 'users'"):
        hvd.evaluate(model, IDS[rows], LABELS[rows], batch_size=BATCH, verbose=0)


@on(2)
def test_refused_options():
    with pytest.raises(ValueError, match="cannot take embeddings_regularizer='l2'"):
        hvd.ShardedEmbedding(ROWS, 4, embeddings_regularizer="l2")
    if not IS_1:
        with pytest.raises(ValueError, match="Adafactor cannot update ShardedEmbedding 'users'"):
            fit(build(True, keras.optimizers.Adafactor()), True)
