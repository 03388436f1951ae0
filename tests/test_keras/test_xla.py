"""Training that XLA compiles matches one uncompiled process on the whole batch."""

import contextlib
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import (
    IMAGES,
    IS_1,
    IS_KERAS_3,
    LABELS,
    adam,
    assert_same_weights,
    build,
    callbacks,
    fit,
    keras,
    loss_scaled,
    save_on_rank_0,
    sgd,
)
from test_keras.models import environment as environment

pytestmark = pytest.mark.skipif(IS_1, reason="1.15 has no jit_compile")


@contextlib.contextmanager
def counting_stages():
    """Counts the stages of collectives that are handed to XLA."""
    from hvd_tf._tensorflow.xla.lowering import Lowering

    with mock.patch.object(Lowering, "_stage", autospec=True, side_effect=Lowering._stage) as stage:
        yield stage


def with_a_gpu():
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    return mock.patch.object(tf.config, "list_physical_devices", lambda *_: [gpu])


@on(2)
def test_fit_with_batch_normalization_and_a_short_last_batch():
    whole = build(adam(), middle=keras.layers.BatchNormalization(momentum=0.5))
    layer = hvd_tf.SyncBatchNormalization(momentum=0.5)
    optimizer = hvd.DistributedOptimizer(adam())
    shared = build(optimizer, hvd.rank(), layer, jit_compile=True, steps_per_execution=2)
    whole.fit(IMAGES[:60], LABELS[:60], 24, shuffle=False, verbose=0)
    rows, start = slice(hvd.rank(), 60, 2), [callbacks.BroadcastGlobalVariablesCallback(0)]
    with counting_stages() as stage:
        shared.fit(IMAGES[rows], LABELS[rows], 12, shuffle=False, verbose=0, callbacks=start)
    assert shared.jit_compile and stage.called
    assert_same_weights(shared, whole, 2e-4)


@pytest.mark.legs("latest")
@on(2)
def test_accumulation_compression_groups_and_loss_scaling():
    whole = build(sgd())
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True, groups=2)
    optimizer = hvd.DistributedOptimizer(sgd(), compression=hvd.Compression.bf16, **options)
    shared = build(loss_scaled(optimizer), jit_compile=True)
    fit(whole, False), fit(shared, True, passes=2)
    assert_same_weights(shared, whole, 5e-4)


@on(2)
def test_sparse_gradients_of_batches_that_differ_between_ranks():
    def model(optimizer, **options):
        start = keras.initializers.Constant(0.1)
        result = keras.Sequential([keras.layers.Embedding(9, 1, embeddings_initializer=start)])
        result.compile(optimizer, lambda y, out: tf.reduce_sum(tf.square(out - 1)), **options)
        return result

    ids = np.array([[1], [1], [4], [1], [7]])
    whole, shared = (
        model(sgd()),
        model(hvd.DistributedOptimizer(sgd(), op=hvd.Sum), jit_compile=True),
    )
    own = np.split(ids, [2])[hvd.rank()]
    for _ in range(2):
        whole.train_on_batch(ids, ids), shared.train_on_batch(own, own)
    assert_same_weights(shared, whole)


@pytest.mark.legs("latest")
@on(2)
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_tape_in_one_function_and_the_optimizer_in_another(is_reduced):
    """The optimizer then compares the ranks' gradients, to reduce them only once."""
    weights = [tf.Variable(tf.zeros([3]), name=name) for name in "ab"]
    optimizer = hvd.DistributedOptimizer(sgd(momentum=0.0, learning_rate=1.0), op=hvd.Sum)
    optimizer.build(weights)

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 3])])
    def compute(x):
        with hvd_tf.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = tf.reduce_sum(x * weights[0] + 2 * x * weights[1])
        return tape.gradient(loss, weights)

    @tf.function(jit_compile=True)
    def apply(grads):
        optimizer.apply_gradients(zip(grads, weights))

    grads = compute(tf.ones([1 + hvd.rank(), 3]))
    assert_allclose(grads, [[3] * 3, [6] * 3])
    if not is_reduced:  # the same numbers, in other places
        grads = [tf.roll([1.0, 2.0, 3.0], hvd.rank(), 0), tf.fill([3], 1.0 - 2 * hvd.rank())]
    apply(grads)
    assert_allclose(weights, [[-3] * 3, [-6] * 3] if is_reduced else [[-4, -3, -5], [0] * 3])
    # XLA drops TensorFlow's own assertions.
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot know whether"):
        apply([tf.ones([3]), tf.fill([3], float(hvd.rank()))])


@pytest.mark.skipif(not IS_KERAS_3, reason='only Keras 3 has "auto"')
@on(2)
def test_auto_is_keras_own_choice_also_after_loading(tmp_path):
    def model():
        return build(hvd.DistributedOptimizer(sgd()), middle=hvd_tf.SyncBatchNormalization())

    assert not model().jit_compile
    with with_a_gpu():
        chosen = model()
        assert not build(hvd.DistributedOptimizer(sgd(), sharded=True)).jit_compile
    assert chosen.jit_compile
    assert hvd.load_model(save_on_rank_0(chosen, tmp_path / "model.keras")).jit_compile


@pytest.mark.skipif(not IS_KERAS_3, reason='only Keras 3 has "auto"')
@on(2)
@pytest.mark.parametrize("is_refused", [False, True])
def test_auto_does_without_xla_where_it_would_be_refused(is_refused):
    class Gathering(keras.layers.Layer):
        def call(self, x):
            positive = tf.stop_gradient(tf.boolean_mask(x, x > 0))  # of no known length
            return x + 0 * tf.reduce_sum(hvd_tf.allgather(positive))

        def compute_output_shape(self, shape):
            return shape

    whole, middle = build(sgd()), Gathering() if is_refused else None
    with with_a_gpu():
        shared = build(hvd.DistributedOptimizer(sgd()), middle=middle)
    fit(whole, False)
    with counting_stages() as stages, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(shared, True)
    assert any("without XLA" in str(each.message) for each in caught) == is_refused
    assert shared.jit_compile and bool(stages.call_count) != is_refused
    assert_same_weights(shared, whole)


@on(2)
def test_without_the_library_keras_trains_uncompiled_after_one_warning(tmp_path):
    from hvd_tf._tensorflow.ops import xla_library as library

    whole = build(sgd())
    fit(whole, False)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, HVD_TF_CACHE=str(tmp_path), CXX="false"))
        library.load.cache_clear()
        stack.callback(library.load.cache_clear)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        stage = stack.enter_context(counting_stages())
        shared = build(hvd.DistributedOptimizer(sgd()), jit_compile=True)
        fit(shared, True)
        with with_a_gpu():
            assert not build(hvd.DistributedOptimizer(sgd())).jit_compile
    (warning,) = [str(each.message) for each in caught if "XLA" in str(each.message)]
    assert "will run without XLA" in warning and "could not compile its XLA calls" in warning
    assert not stage.called
    assert_same_weights(shared, whole)
