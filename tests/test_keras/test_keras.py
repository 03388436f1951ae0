"""`model.fit` on several ranks matches one process on the whole batch."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import hvd_tf
import hvd_tf.keras as hvd

keras = tf.keras
IS_1 = tf.__version__ < "2"
IS_KERAS_3 = hasattr(keras, "ops")
BATCH, STEPS = 24, 4
IMAGES, LABELS = (x[: BATCH * STEPS] for x in load_digits(return_X_y=True))
IMAGES = (IMAGES / 16).astype(np.float32)
callbacks = hvd.callbacks
FAMILIES = ["optimizers"] + ["legacy"] * (not IS_1 and not IS_KERAS_3)


def environment():
    """A job of its own, which TensorFlow 1.15 runs in graph mode."""
    return {"TF_NUM_INTRAOP_THREADS": "1"}


def sgd(family="optimizers", **options):
    module = keras.optimizers.legacy if family == "legacy" else keras.optimizers
    return module.SGD(**{"learning_rate": 0.1, "momentum": 0.5, **options})


def build(optimizer, seed=0, middle=None, **options):
    layers = [
        keras.layers.Dense(8, name="hidden"),
        *([middle] if middle else []),
        keras.layers.Dense(10, name="out"),
        keras.layers.Activation("softmax", dtype="float32"),
    ]
    outputs = inputs = keras.Input([64])
    for layer in layers:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    random = np.random.RandomState(seed)
    model.set_weights([random.uniform(0.01, 0.1, x.shape) for x in model.get_weights()])
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def fit(model, is_shared, passes=1, images=IMAGES, **options):
    rows = slice(hvd.rank(), None, hvd.size()) if is_shared else slice(None)
    size = BATCH // (hvd.size() if is_shared else 1) // passes
    return model.fit(images[rows], LABELS[rows], size, shuffle=False, verbose=0, **options)


def assert_same_weights(first, second, tolerance=1e-5):
    for a, b in zip(first.get_weights(), second.get_weights()):
        assert_allclose(a, b, atol=tolerance)


@contextlib.contextmanager
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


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
    iterations = shared.optimizer.iterations
    assert (iterations.numpy() if not IS_1 else keras.backend.get_value(iterations)) == 2 * STEPS


@on(2)
@pytest.mark.parametrize("passes", [1, 2])
def test_mixed_precision_when_one_rank_overflows(passes):
    images = IMAGES.copy()
    images[BATCH + 1, 10] = np.inf  # in the second step, on rank 1

    def scaled(optimizer):
        return (
            keras.mixed_precision.experimental.LossScaleOptimizer(optimizer, "dynamic")
            if IS_1
            else optimizer
        )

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
def test_sync_batch_normalization():
    whole = build(sgd(), middle=keras.layers.BatchNormalization(momentum=0.5))
    shared = build(
        hvd.DistributedOptimizer(sgd()), middle=hvd_tf.SyncBatchNormalization(momentum=0.5)
    )
    fit(whole, False), fit(shared, True)
    assert_same_weights(shared, whole, 1e-4)
    assert_allclose(shared.predict(IMAGES, verbose=0), whole.predict(IMAGES, verbose=0), atol=1e-4)


@on(2, "2+1")
def test_sync_batch_normalization_weighs_by_batch_size():
    batches = np.split(IMAGES[:20, 20:24], [17, 20][: hvd.size() - 1])
    layers = [hvd_tf.SyncBatchNormalization(epsilon=0.01) for _ in range(2)]
    assert layers[0].name != layers[1].name
    output = layers[0](tf.constant(batches[hvd.rank()]), training=True)
    combined = np.vstack(batches)
    expected = (batches[hvd.rank()] - combined.mean(0)) / np.sqrt(combined.var(0) + 0.01)
    assert_allclose(
        keras.backend.get_session().run(output) if IS_1 else output, expected, atol=1e-5
    )


@pytest.mark.skipif(IS_1, reason="graph mode has no custom loops")
@on(2)
@pytest.mark.parametrize("reducer", ["optimizer", "tape", "traced tape", "script"])
def test_a_custom_loop_reduces_exactly_once(reducer):
    weight = keras.Variable(0.0) if IS_KERAS_3 else tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(sgd(learning_rate=1.0, momentum=0.0), op=hvd.Sum)

    def gradient():
        with tf.GradientTape() as tape:
            loss = weight * (hvd.rank() + 1.0)
        if "tape" in reducer:
            return hvd_tf.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [weight])[0] * 1
        (grad,) = tape.gradient(loss, [weight])
        return hvd_tf.allreduce(grad, op=hvd.Sum) if reducer == "script" else grad

    compute = tf.function(gradient) if "traced" in reducer else gradient
    for _ in range(2):
        optimizer.apply_gradients([(compute(), weight)])
    assert weight.numpy() == -6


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
def test_warm_up_and_schedule_with_momentum_correction():
    class Line(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(), initializer="zeros")

        def call(self, x):
            return x * self.w

    model = keras.Sequential([keras.Input([1]), Line()])
    model.compile(hvd.DistributedOptimizer(sgd()), lambda _, y: tf.reduce_mean(y))
    schedule = [
        callbacks.LearningRateWarmupCallback(0.4, 2),
        callbacks.LearningRateScheduleCallback(0.4, 0.5, start_epoch=2),
    ]
    history = model.fit(
        np.ones((2, 1)), np.ones((2, 1)), 1, 4, verbose=0, callbacks=schedule
    ).history
    assert_allclose(history["lr"], [0.3, 0.4, 0.4, 0.2], rtol=1e-6)
    weight, velocity, old = 0, 0, 0.1
    for rate in [0.25, 0.3, 0.35, 0.4, 0.4, 0.4, 0.2, 0.2]:
        velocity = 0.5 * rate / old * velocity - rate
        weight, old = weight + velocity, rate
    assert_allclose(model.get_weights()[0], weight, rtol=1e-5)


@on(2)
def test_metrics_that_only_some_ranks_have():
    logs = {"loss": hvd.rank(), "note": "text", **({"val_loss": 3.0} if hvd.rank() == 0 else {})}
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs == {"loss": 0.5, "note": "text", **({"val_loss": 3.0} if hvd.rank() == 0 else {})}


@on(2)
def test_operations_on_values():
    results = [
        hvd.allreduce(float(hvd.rank())),
        hvd.allgather([hvd.rank()]),
        hvd.broadcast(hvd.rank(), 1),
        hvd.reducescatter([1, 2], op=hvd.Sum),
    ]
    assert all(tf.is_tensor(x) != IS_1 for x in results)
    for result, expected in zip(results, [0.5, [0, 1], 1, [2 + 2 * hvd.rank()]]):
        assert_array_equal(result, expected)
    assert callbacks.BestModelCheckpoint().save_best_only


@pytest.mark.skipif(IS_1, reason="1.15 has no jit_compile")
@on(2)
def test_xla():
    with pytest.raises(ValueError, match="Pass jit_compile=False"):
        fit(build(hvd.DistributedOptimizer(sgd()), jit_compile=True), True)
    if IS_KERAS_3:
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        with mock.patch.object(tf.config, "list_physical_devices", lambda *_: [gpu]):
            assert (
                build(sgd()).jit_compile and not build(hvd.DistributedOptimizer(sgd())).jit_compile
            )


@on(2)
def test_the_replica_check():
    check = callbacks.CheckReplicasCallback(2)
    model = build(hvd.DistributedOptimizer(sgd()), seed=hvd.rank())
    with pytest.raises(tf.errors.InvalidArgumentError, match="4 of their variables: hidden.*bias"):
        fit(model, True, callbacks=[check])
    fit(model, True, callbacks=[callbacks.BroadcastGlobalVariablesCallback(0), check])
