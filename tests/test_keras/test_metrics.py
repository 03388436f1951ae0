"""Keras' metrics over all ranks' examples, against one process on the whole set."""

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import IS_1, keras
from test_keras.models import environment as environment

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(40, 3).astype(np.float32)
Y = (X.sum(1, keepdims=True) + RANDOM.randn(40, 1) > 0).astype(np.float32)
SCORES = 1 / (1 + np.exp(-X[:, :1]))


def rows(first_rank_has):
    return slice(first_rank_has) if hvd.rank() == 0 else slice(first_rank_has, None)


def run(ops):
    return ops if tf.executing_eagerly() else keras.backend.get_session().run(ops)


class Total(keras.metrics.Metric):
    def __init__(self, name="total", **options):
        super().__init__(name=name, **options)
        self.value = self.add_weight(name="value", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        return self.value.assign_add(tf.reduce_sum(y_pred))

    def result(self):
        return tf.identity(self.value)


class Largest(Total):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return self.value.assign(tf.maximum(self.value, tf.reduce_max(y_pred)))


class MergedLargest(Largest):
    def merge_state(self, metrics):
        self.value.assign(tf.reduce_max([each.result() for each in [self, *metrics]]))


class Counting(Total):
    calls = 0

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.calls += 1
        return super().update_state(y_true, y_pred)


class Flipped(keras.metrics.AUC):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(1 - y_true, y_pred, sample_weight)
        return tf.constant(0)  # for 1.15, which makes this a tf.function, to have something to run


def updated(metrics, chosen):
    if len(Y[chosen]):
        run([x.update_state(tf.constant(Y[chosen]), tf.constant(SCORES[chosen])) for x in metrics])
    return metrics


@on(2)
@pytest.mark.parametrize("first_rank_has", [0, 7])
def test_metrics_in_a_custom_loop(first_rank_has):
    kinds = [keras.metrics.AUC, keras.metrics.RootMeanSquaredError, Total, Flipped]
    kinds += [] if IS_1 else [MergedLargest, keras.metrics.R2Score]  # which builds on first use
    expected = run([x.result() for x in updated([kind() for kind in kinds], slice(None))])
    metrics = updated([kind() for kind in kinds], rows(first_rank_has))
    for _ in range(2):
        assert_allclose(hvd.combine_metrics(metrics), expected, rtol=1e-5)
    assert_allclose(run(metrics[2].result()), SCORES[rows(first_rank_has)].sum(), rtol=1e-5)
    assert hvd.combine_metrics({"x": metrics[2]}) == {"x": pytest.approx(SCORES.sum())}


@on(2)
def test_a_state_that_is_no_sum_is_refused_by_name():
    for kind, reason in [(Largest, "value' is not a sum"), (Counting, "attribute 'calls'")]:
        with pytest.raises(ValueError, match=f"metric 'odd' cannot be combined.*{reason}"):
            hvd.combine_metrics(updated([kind("odd")], rows(7)))


def build(metrics):
    inputs = keras.Input([3])
    normalized = keras.layers.BatchNormalization(momentum=0.5)(inputs)
    ones = keras.initializers.Constant(1.0)
    model = keras.Model(
        inputs, keras.layers.Dense(1, "sigmoid", kernel_initializer=ones)(normalized)
    )
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    model.compile(optimizer, "binary_crossentropy", metrics=metrics)
    return model


def one_process(model):
    """What rank 0's model makes of the whole set."""
    values = model.evaluate(X, Y, batch_size=40, verbose=0)
    return dict(zip(["loss", "auc", "total"], hvd_tf.broadcast_object(values)))


@on(2)
def test_evaluate_and_validation():
    model = build([keras.metrics.AUC(name="auc"), Total()])
    expected = one_process(build([keras.metrics.AUC(name="auc"), Total()]))
    nothing = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: False).batch(4)
    share = (X, Y) if hvd.rank() == 1 else (nothing,)
    assert hvd.evaluate(model, *share, verbose=0) == pytest.approx(expected, rel=1e-5)

    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    callbacks.append(hvd.callbacks.CombineMetricsCallback())
    for first_rank_has in (0, 7):
        x, y = X[rows(first_rank_has)], Y[rows(first_rank_has)]
        options = {"validation_data": (x, y) if len(x) else None, "callbacks": callbacks}
        history = model.fit(X[rows(20)], Y[rows(20)], 10, 2, 0, **options).history
        weights, expected = model.get_weights(), one_process(model)
        validated = {key: history[f"val_{key}"][-1] for key in expected}
        assert validated == pytest.approx(expected, rel=1e-5)
        for _ in range(2):
            results = hvd.evaluate(model, x, y, batch_size=6, verbose=0)
            assert results == pytest.approx(expected, rel=1e-5)
        for before, after in zip(weights, model.get_weights()):
            assert np.array_equal(before, after)

    with pytest.raises(ValueError, match=r"call hvd.evaluate\(model"):
        model.evaluate(X, Y, verbose=0, callbacks=callbacks)
    with pytest.raises(ValueError, match="no example on any rank"):
        hvd.evaluate(model, X[:0], Y[:0])
    with pytest.raises(ValueError, match="metric 'odd' cannot be combined"):
        hvd.evaluate(build([Largest("odd")]), X[rows(0)], Y[rows(0)], verbose=0)


@on(2)
def test_a_model_with_two_outputs():
    inputs, ones = keras.Input([3]), keras.initializers.Constant(1.0)
    outputs = [keras.layers.Dense(1, kernel_initializer=ones, name=x)(inputs) for x in "ab"]
    model = keras.Model(inputs, outputs)
    model.compile("sgd", ["mse", "mae"], metrics=[["mae"], []])
    errors, mine = X.sum(1, keepdims=True) - Y, rows(10)
    square, absolute = np.mean(errors**2), np.mean(abs(errors))
    results = hvd.evaluate(model, X[mine], [Y[mine]] * 2, batch_size=5, verbose=0)
    expected = {"loss": square + absolute, "a_loss": square, "b_loss": absolute}
    expected["a_mean_absolute_error" if IS_1 else "a_mae"] = absolute
    assert results == pytest.approx(expected, rel=1e-5)


@pytest.mark.skipif(IS_1, reason="1.15 has no test_step")
@on(2)
def test_a_log_that_is_no_metric_is_refused_by_name():
    class Logging(keras.Sequential):
        def test_step(self, data):
            return {**super().test_step(data), "last": tf.reduce_mean(data[0])}

    model = Logging([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="metric 'last' cannot be combined: test_step logs it"):
        hvd.evaluate(model, X[rows(7)], Y[rows(7)], verbose=0)
