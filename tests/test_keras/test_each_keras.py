"""What differs between Kerases, against one process. They are written for every release.

They use `tf_keras` or the standalone Keras where one is installed, beside another `tf.keras`.
"""

import contextlib
import functools
import importlib
import importlib.util
import warnings

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._keras import standalone
from test_keras.models import (
    BATCH,
    IMAGES,
    IS_1,
    LABELS,
    LOSS,
    STEPS,
    VERSION,
    assert_same_weights,
    callbacks,
    fit,
    save_on_rank_0,
)
from test_keras.models import environment as environment

pytestmark = pytest.mark.legs("tf1.15", "latest")

IS_STANDALONE = VERSION < (2, 4) and bool(importlib.util.find_spec("keras"))
IS_TF_KERAS = bool(importlib.util.find_spec("tf_keras"))
OTHER = "keras" if IS_STANDALONE else "tf_keras" if IS_TF_KERAS else None
keras = importlib.import_module(OTHER) if OTHER else tf.keras
IS_KERAS_3 = hasattr(keras, "ops")
KINDS = ["usual"]
if (2, 9) <= VERSION <= (2, 15):
    KINDS.append("legacy" if VERSION >= (2, 11) else "experimental")
load_model = standalone.load_model if IS_STANDALONE else hvd.load_model

standalone_only = pytest.mark.skipif(not IS_STANDALONE, reason="needs the standalone Keras")
not_standalone = pytest.mark.skipif(IS_STANDALONE, reason="the standalone Keras has no such thing")


def afresh(test):
    """The ranks make different models, which would shift the names of later tests' layers."""

    @functools.wraps(test)
    def run(**arguments):
        keras.backend.clear_session()
        test(**arguments)
        keras.backend.clear_session()

    return on(2)(run)


def optimizer(name, kind="usual", rate=0.05, keras=keras, **options):
    module = keras.optimizers if kind == "usual" else getattr(keras.optimizers, kind)
    if keras.__name__ == "keras" and IS_STANDALONE:
        # Without a global norm, it may update a weight before the backward pass has read it.
        options.setdefault("clipnorm", 1e9)
    return getattr(module, name)(rate, **options)


def adaptive(kind="usual", rate=0.01, **options):
    """The standalone Keras' Adam differs from run to run, so it cannot give an expected value."""
    is_racy = IS_STANDALONE and options.get("keras", keras) is keras
    return optimizer("RMSprop" if is_racy else "Adam", kind, rate, epsilon=1e-4, **options)


def build(optimizer, seed=0, middle=(), keras=keras, **options):
    outputs = inputs = keras.Input([64])
    for layer in [keras.layers.Dense(16), *middle, keras.layers.Dense(10, activation="softmax")]:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    random = np.random.RandomState(seed)
    model.set_weights([random.uniform(0.01, 0.1, x.shape) for x in model.get_weights()])
    model.compile(optimizer, LOSS, **options)
    return model


def start():
    return [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.CheckReplicasCallback(2)]


def recorder(losses, takes_tensors):
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, x: losses.append(x["loss"]))
    callback._supports_tf_logs = takes_tensors  # as ModelCheckpoint and EarlyStopping do
    return callback


# Horovod has the scripts for 2.0 and 2.1 compile in the second way.
COMPILED = [{}] + [{"experimental_run_tf_function": False}] * ((2, 0) <= VERSION <= (2, 1))


@afresh
@pytest.mark.parametrize("compiled", COMPILED[: 1 if IS_STANDALONE else 2], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [{"clipnorm": 0.1}, {"clipvalue": 0.01}], ids=str)
def test_fit_clips_after_reducing_and_averages_the_logs(limit, kind, compiled):
    def sgd():
        return optimizer("SGD", kind, momentum=0.5, **limit)

    whole = build(sgd(), **compiled)
    expected = fit(whole, False).history["loss"]
    shared, seen = build(hvd.DistributedOptimizer(sgd()), hvd.rank(), **compiled), []
    readers = [recorder(seen, takes_tensors) for takes_tensors in (True, False)]
    listed = [recorder([], False), *start(), callbacks.MetricAverageCallback(), *readers]
    history = fit(shared, True, callbacks=listed).history
    assert_same_weights(shared, whole)
    assert_allclose([*history["loss"], *seen], expected * 3, rtol=1e-5)


def fit_from_a_sequence(model, keras, **options):
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            rows = slice(index * BATCH + hvd.rank(), (index + 1) * BATCH, hvd.size())
            return IMAGES[rows], LABELS[rows]

    method = model.fit_generator if VERSION < (2, 1) or IS_STANDALONE else model.fit
    method(Batches(), shuffle=False, verbose=0, **options)


@afresh
@pytest.mark.parametrize("is_other", [False, True][: 2 if OTHER else 1])
def test_only_the_root_resumes_from_a_sequence(is_other, tmp_path):
    module, load = (keras, load_model) if is_other else (tf.keras, hvd.load_model)

    def fresh(seed):
        return build(hvd.DistributedOptimizer(adaptive(keras=module)), seed, keras=module)

    whole, first = build(adaptive(keras=module), keras=module), fresh(0)
    fit(whole, False, epochs=2), fit(first, True)
    suffix = "keras" if VERSION >= (2, 13) else "h5"
    path = save_on_rank_0(first, tmp_path / f"model.{suffix}")
    expected = whole.get_weights()
    module.backend.clear_session()
    # Beside `tf_keras`, the file decides. It is the only fact that `load_model` has.
    resumed = load(path) if hvd.rank() == 0 else fresh(1)
    assert isinstance(resumed, module.Model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not broadcast")
        fit_from_a_sequence(resumed, module, callbacks=start())
    for ours, theirs in zip(resumed.get_weights(), expected):
        assert_allclose(ours, theirs, atol=1e-5)


@afresh
@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_optimizer_carries_on(kind):
    whole, shared = build(adaptive(kind)), build(adaptive(kind))
    fit(whole, False, epochs=2), fit(shared, False)
    shared.compile(hvd_tf.DistributedOptimizer(shared.optimizer), LOSS)
    fit(shared, True)
    assert_same_weights(shared, whole)


@pytest.mark.skipif(VERSION < (2, 4), reason="only a step can build such a model")
@afresh
@pytest.mark.parametrize("is_other", [False, True][: 2 if OTHER else 1])
def test_a_model_that_fit_builds_starts_from_the_roots_weights(is_other):
    module = keras if is_other else tf.keras

    def unbuilt(optimizer, seed):
        random = module.initializers.RandomNormal(stddev=0.5, seed=seed)
        model = module.Sequential([module.layers.Dense(10, "softmax", kernel_initializer=random)])
        model.compile(optimizer, LOSS, metrics=["accuracy"])
        return model

    whole = unbuilt(adaptive(keras=module), 1)
    shared = unbuilt(hvd.DistributedOptimizer(adaptive(keras=module)), 1 + hvd.rank())
    fit(whole, False), fit(shared, True, callbacks=start())
    assert_same_weights(shared, whole)


@afresh
def test_schedules_and_the_best_checkpoint(tmp_path):
    def rates(epoch):
        return 0.1 * 0.5**epoch

    whole = build(optimizer("SGD"))
    fit(whole, False, epochs=2, callbacks=[keras.callbacks.LearningRateScheduler(rates)])
    shared = build(hvd.DistributedOptimizer(optimizer("SGD")))
    best = callbacks.BestModelCheckpoint("lr", mode="min")
    best.filepath = str(tmp_path / f"{hvd.rank()}.{'keras' if IS_KERAS_3 else 'h5'}")
    schedule = callbacks.LearningRateScheduleCallback(0.1, lambda epoch: [1, 0.5, 2][epoch])
    history = fit(shared, True, epochs=3, callbacks=[schedule, best]).history
    assert_allclose(history["lr"], [0.1, 0.05, 0.2], rtol=1e-6)
    assert_same_weights(keras.models.load_model(best.filepath), whole)


@afresh
def test_local_layers_and_their_slots_stay_local():
    model = build(adaptive(), hvd.rank())
    model.compile(hvd.PartialDistributedOptimizer(adaptive(), local_layers=model.layers[1]), LOSS)
    fit(model, True)
    broadcast = callbacks.BroadcastGlobalVariablesCallback(0)
    broadcast.set_model(model)
    broadcast.on_train_begin()
    listed = model.optimizer.weights if IS_STANDALONE else model.optimizer.variables
    state = [*model.weights, *(listed() if callable(listed) else listed)]
    values = keras.backend.batch_get_value(state) if IS_1 else [x.numpy() for x in state]
    for first, second in zip(*hvd_tf.allgather_object(values)):
        assert np.array_equal(first, second) == (first.shape not in [(64, 16), (16,)])


@not_standalone
@afresh
@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_and_sharding_with_a_schedule_and_clipping(kind):
    def falling(rate, steps):
        schedule = keras.optimizers.schedules.ExponentialDecay(rate, steps, 0.5)
        return adaptive(kind, schedule, clipnorm=0.1)

    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True, sharded=True)
    whole = build(falling(0.02, 1))
    # The schedule counts passes, and an update comes with the second one.
    shared = build(hvd.DistributedOptimizer(falling(0.02 * 2**0.5, 2), **options), hvd.rank())
    fit(whole, False), fit(shared, True, passes=2, callbacks=start()[:1])
    assert_same_weights(shared, whole)


@pytest.mark.skipif(VERSION < (2, 10), reason="no earlier AdamW has exclusions")
@afresh
def test_a_sharded_weight_that_is_excluded_from_decay():
    def decaying():
        kind = "experimental" if VERSION < (2, 12) else "usual"
        result = optimizer("AdamW", kind, 0.01, weight_decay=5.0, epsilon=1e-4)
        result.exclude_from_weight_decay(var_names=["kernel"])
        return result

    whole, shared = build(decaying()), build(hvd.DistributedOptimizer(decaying(), sharded=True))
    fit(whole, False), fit(shared, True)
    assert_same_weights(shared, whole)


@not_standalone
@afresh
@pytest.mark.parametrize("kind", KINDS[:1] if VERSION == (2, 9) else KINDS)  # its own fit fails
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_loss_scaler_when_one_rank_overflows(is_inside, kind):
    def scaled(inner):
        if VERSION < (2, 4):
            return keras.mixed_precision.experimental.LossScaleOptimizer(inner, "dynamic")
        return keras.mixed_precision.LossScaleOptimizer(inner)

    images = IMAGES.copy()
    images[BATCH + 1, 10] = np.inf  # in the second step, on rank 1
    wrap = hvd.DistributedOptimizer
    whole = build(scaled(adaptive(kind)))
    shared = build(
        scaled(wrap(adaptive(kind))) if is_inside else wrap(scaled(adaptive(kind))), hvd.rank()
    )
    fit(whole, False, images=images), fit(shared, True, images=images, callbacks=start())
    assert_same_weights(shared, whole)


@not_standalone
@afresh
def test_sync_batch_normalization_also_after_keras_own_loading(tmp_path):
    ours = hvd_tf.SyncBatchNormalization.for_keras(keras)
    whole = build(adaptive(), middle=[keras.layers.BatchNormalization(momentum=0.5)])
    first = build(adaptive(), middle=[ours(momentum=0.5)])
    path = save_on_rank_0(first, tmp_path / ("model.keras" if IS_KERAS_3 else "model.h5"))
    shared = keras.models.load_model(path)
    for model, wrap in [(whole, lambda x: x), (shared, hvd.DistributedOptimizer)]:
        model.compile(wrap(optimizer("SGD")), LOSS)
        fit(model, model is shared)
    assert_same_weights(shared, whole, 1e-4)


@pytest.mark.skipif(not IS_TF_KERAS, reason="needs tf_keras")
@afresh
def test_a_layer_of_another_keras_is_refused():
    model = build(hvd.DistributedOptimizer(adaptive()))
    model.norm = hvd_tf.SyncBatchNormalization(name="norm")
    with pytest.raises(TypeError, match="'norm' is from keras.src, but its model is from tf_keras"):
        fit(model, True, callbacks=start())


@pytest.mark.skipif(VERSION < (2, 1) or IS_STANDALONE, reason="has no such layer")
@afresh
def test_a_vocabulary_that_each_rank_adapted_to_its_own_data():
    def reading(optimizer, rank):
        layers = keras.layers if VERSION >= (2, 6) else keras.layers.experimental.preprocessing
        text = layers.TextVectorization(output_sequence_length=1)
        text.adapt(np.array([["a"], ["b"], ["b"], ["c"], ["c"], ["c"]] + [["a"]] * 5 * rank))
        inputs = keras.Input([1], dtype="string")
        rows = keras.layers.Embedding(5, 10, embeddings_initializer="ones")(text(inputs))
        model = keras.Model(inputs, keras.layers.Softmax()(keras.layers.Flatten()(rows)))
        model.compile(optimizer, LOSS)
        return model

    whole = reading(optimizer("SGD"), 0)
    shared = reading(hvd.DistributedOptimizer(optimizer("SGD")), hvd.rank())
    words = np.array(list("abc"), object)[LABELS[:, None] % 3]
    fit(whole, False, images=words), fit(shared, True, images=words, callbacks=start())
    assert_allclose(*(x.trainable_weights[0].numpy() for x in (shared, whole)), atol=1e-6)


@standalone_only
@afresh
def test_what_a_standalone_optimizer_cannot_do_is_refused():
    for name, value in [("backward_passes_per_step", 2), ("sharded", True)]:
        with pytest.raises(ValueError, match=f"{name}={value} needs .* keras.optimizers.RMSprop"):
            hvd.DistributedOptimizer(adaptive(), **{name: value})

    class Plain(keras.optimizers.SGD):
        def get_updates(self, loss, params):
            grads = keras.backend.gradients(loss, params)
            return [keras.backend.update_sub(*pair) for pair in zip(params, grads)]

    with pytest.raises(ValueError, match="Plain.get_updates does not take its gradients from"):
        fit(build(hvd.DistributedOptimizer(Plain())), True)


@standalone_only
@afresh
def test_a_standalone_adam_counts_alike_on_all_ranks():
    """For a constant gradient, each of its steps is as long as the rate."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", input_shape=[1])
    model = keras.Sequential([layer])
    slow = keras.optimizers.Adam(1.0, beta_1=0.99, epsilon=1e-9)
    model.compile(hvd.DistributedOptimizer(slow), lambda _, y: keras.backend.mean(y))
    model.fit(np.ones((40, 1)), np.ones((40, 1)), 1, verbose=0)
    assert_allclose(model.get_weights()[0], -40, rtol=1e-4)


@standalone_only
@afresh
def test_a_standalone_optimizer_repairs_its_replicas():
    model = build(hvd.DistributedOptimizer(optimizer("SGD", momentum=0.5)), hvd.rank())
    with pytest.warns(UserWarning, match="dense") if hvd.rank() == 0 else contextlib.nullcontext():
        fit(model, True, epochs=3)
    for first, second in zip(*hvd_tf.allgather_object(model.get_weights())):
        assert_allclose(first, second, rtol=0)


@pytest.mark.skipif(not (IS_STANDALONE and IS_1), reason="needs the standalone Keras' session")
@afresh
def test_horovod_keras_runs_in_the_standalone_session():
    expected, model = build(adaptive()), build(adaptive(), hvd.rank())
    standalone.broadcast_global_variables(0)
    assert_same_weights(model, expected, 0)
    assert_allclose(standalone.allreduce(model.weights[1]), expected.get_weights()[1])


@pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="needs Keras 3")
@afresh
def test_another_back_end_is_refused():
    model = build(adaptive(keras=tf.keras), keras=tf.keras)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras.src.backend.config._BACKEND", "jax")
        for attempt in [
            lambda: hvd.DistributedOptimizer(model.optimizer),
            lambda: callbacks.MetricAverageCallback().set_model(model),
            lambda: hvd.load_model("model.keras"),
            lambda: hvd.elastic.KerasState(model),
            hvd_tf.SyncBatchNormalization,
        ]:
            with pytest.raises(RuntimeError, match="only on TensorFlow, but its back end is 'jax'"):
                attempt()
