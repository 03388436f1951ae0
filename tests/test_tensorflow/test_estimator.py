"""Estimator under hvd.run_config, against one process on the whole data."""

import os
import time

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import v1
from harness.legs import on_leg
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd
from test_tensorflow import uneven
from test_tensorflow.uneven import assert_saved, trained

# Those of Estimator's parts that differ between its versions are tested on both.
on_one_version = pytest.mark.legs("tf1.15")
pytestmark = [
    pytest.mark.legs("tf1.15", "tf2.15"),
    pytest.mark.skipif(not hasattr(tf, "estimator"), reason="2.15 was the last with Estimator"),
]
TEST_SET = [uneven.batch(9, i) for i in range(5)]
X, Y = map(np.concatenate, zip(*TEST_SET))


def model_fn(features, labels, mode):
    probabilities, loss = uneven.forward(features, labels)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"p": probabilities})
    if mode == tf.estimator.ModeKeys.TRAIN:
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=uneven.train_op(features, loss))
    metrics = {
        "auc": v1.metrics.auc(labels, probabilities),
        "mean": v1.metrics.mean(probabilities),
        "positives": v1.metrics.true_positives(labels, labels),
    }
    return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)


def make(tmp_path, is_shared=True, root=0, function=model_fn, **options):
    folder = tmp_path / str(root if is_shared else hvd.rank())
    config = hvd.run_config(str(folder), root_rank=root, **options)
    return tf.estimator.Estimator(function, config=config)


def train(estimator, counts, root=0, hooks=(), **options):
    hooks = [hvd.BroadcastGlobalVariablesHook(root), *hooks]
    estimator.train(lambda: uneven.share(counts), hooks, **options)


def whole_set():
    return uneven.dataset(TEST_SET)


def own_share():
    return uneven.dataset(
        TEST_SET[:1] if hvd.rank() == 0 else TEST_SET[hvd.rank() :: hvd.size() - 1]
    )


def serving_input():
    x = v1.placeholder(tf.float64, [None, 3])
    return tf.estimator.export.TensorServingInputReceiver(x, x)


def assert_evaluates(results, state):
    probabilities = uneven.sigmoid(X @ state["weight"])
    assert (results["global_step"], results["positives"]) == (state["global_step"], Y.sum())
    assert_allclose(results["mean"], probabilities.mean(), rtol=1e-5)
    loss = -np.mean(np.log(np.where(Y, probabilities, 1 - probabilities)))
    assert_allclose(results["loss"], loss, rtol=1e-5)


class Listener(v1.train.CheckpointSaverListener):
    def __init__(self, delay=0.0, last_step=None):
        self.delay, self.last_step, self.steps = delay, last_step, []

    def before_save(self, session, step):
        time.sleep(self.delay)

    def after_save(self, session, step):
        self.steps.append(step)
        return step == self.last_step


@on(2)
@pytest.mark.parametrize("is_shared", [on_leg(True, "tf1.15"), False])
def test_every_rank_has_the_last_checkpoint_after_train(tmp_path, is_shared):
    root, state = 1, trained([3, 3], root=1)
    estimator, made_earlier = (make(tmp_path, is_shared, root) for _ in range(2))
    slow = [Listener(0.2)] if hvd.rank() == root else []
    train(estimator, [3, 3], root, saving_listeners=slow)
    assert_evaluates(estimator.evaluate(whole_set), state)
    predicted = [each["p"] for each in made_earlier.predict(whole_set)]
    assert_allclose(predicted, uneven.sigmoid(X @ state["weight"]))
    export = estimator.export_saved_model(str(tmp_path / "exports"), serving_input)
    assert_saved(
        os.path.join(export.decode(), "variables", "variables"), {"weight": state["weight"]}
    )
    names = hvd.allgather_object(os.path.basename(export).decode())
    assert sorted(names) == sorted(os.listdir(tmp_path / "exports"))

    train(estimator, [9, 9], root, max_steps=3)  # which all ranks skip
    train(estimator, [9, 9], root, max_steps=5)
    state = trained([2, 2], root, state)
    assert_allclose(estimator.get_variable_value("weight"), state["weight"])
    assert_saved(tmp_path / "1", state)
    assert not (tmp_path / "0").exists()


@on(2)
@on_one_version
def test_another_ranks_old_checkpoint_is_ignored_and_kept(tmp_path):
    train(make(tmp_path, False, root=1), [2, 2], root=1)
    estimator = make(tmp_path, False, root=0)
    train(estimator, [0, 1], max_steps=2)
    train(estimator, [1, 1], max_steps=2)  # the same name as the old one, with other values
    assert_evaluates(estimator.evaluate(whole_set), trained([1, 1], start=trained([0, 1])))
    assert_saved(tmp_path / "1", trained([2, 2], root=1))


@on(2, "2+1")
@pytest.mark.parametrize(
    "counts", [[1, 5, 3], on_leg([5, 0, 2], "tf1.15")], ids=["root first", "root last"]
)
def test_train_and_evaluate_on_uneven_input(tmp_path, counts):
    counts, evaluations = counts[: hvd.size()], []
    estimator = make(tmp_path, is_shared=counts[0] > 1, save_checkpoints_steps=2)

    class Exporter(tf.estimator.LatestExporter):
        def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
            evaluations.append(eval_result)
            return super().export(estimator, export_path, checkpoint_path, eval_result, False)

    hooks = [hvd.BroadcastGlobalVariablesHook(0), hvd.JoinHook()]
    results, exports = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(lambda: uneven.share(counts), hooks=hooks),
        tf.estimator.EvalSpec(
            own_share,
            hooks=[hvd.CombineMetricsHook()],
            exporters=Exporter("latest", serving_input),
            throttle_secs=0 if hvd.rank() == 0 else 1000,  # as if the clocks disagreed
        ),
    )
    assert_saved(tmp_path / "0", trained(counts))
    assert_evaluates(results, trained(counts))
    assert_allclose(results["auc"], estimator.evaluate(whole_set)["auc"], rtol=1e-6)
    assert [each["global_step"] for each in evaluations] == [2, 4, 5] * (hvd.rank() == 0)
    for each in evaluations:
        assert_evaluates(each, trained([min(x, each["global_step"]) for x in counts]))
    assert len(exports) == (hvd.rank() == 0) and os.listdir(tmp_path) == ["0"]
    assert len(os.listdir(tmp_path / "0" / "export" / "latest")) == 3


@on(2)
@on_one_version
def test_one_clock_decides_on_saves_and_any_listener_stops_all(tmp_path):
    estimator = make(tmp_path, save_checkpoints_secs=1e-6 if hvd.rank() == 0 else 1000)
    listener = Listener(last_step=3 if hvd.rank() == 1 else None)
    train(estimator, [9, 9], saving_listeners=[listener])
    assert listener.steps == [0, 1, 2, 3]
    assert_saved(tmp_path / "0", trained([3, 3]))


@on(2)
def test_early_stopping_stops_all_ranks_and_steps_only_their_own(tmp_path):
    estimator, verdicts = make(tmp_path), iter([False, hvd.rank() == 0])
    early = tf.estimator.experimental.make_early_stopping_hook(
        estimator, lambda: next(verdicts), run_every_secs=None, run_every_steps=1
    )
    train(estimator, [9, 9], hooks=[early])
    assert_saved(tmp_path / "0", trained([2, 2]))
    train(estimator, [9, 9], steps=1 + 2 * hvd.rank())
    assert_saved(tmp_path / "0", trained([1, 3], start=trained([2, 2])))


@on(2)
@on_one_version
def test_a_root_that_waits_can_still_stop_the_others(tmp_path):
    estimator = make(tmp_path, is_shared=False, save_checkpoints_steps=2)

    def should_stop():
        return hvd.rank() == 0 and estimator.get_variable_value("global_step") >= 4

    early = tf.estimator.experimental.make_early_stopping_hook(estimator, should_stop)
    train(estimator, [1, 9], hooks=[early])
    assert_saved(tmp_path / "0", trained([1, 4]))


@on(2)
@on_one_version
def test_the_scripts_own_saver_and_join(tmp_path):
    class Join(v1.train.SessionRunHook):
        def begin(self):
            self.op = hvd.join()

        def end(self, session):
            session.run(self.op)

    own = Listener()
    saver = v1.train.CheckpointSaverHook(str(tmp_path / "0"), save_steps=2, listeners=[own])
    train(make(tmp_path), [1, 3], hooks=[saver, Join()])
    assert own.steps == [0, 2, 3] * (hvd.rank() == 0)
    assert_saved(tmp_path / "0", trained([1, 3]))


@on(2)
@on_one_version
def test_a_warm_start_on_uneven_input(tmp_path):
    train(make(tmp_path), [1, 1])
    config = hvd.run_config(str(tmp_path / "warm"))
    estimator = tf.estimator.Estimator(model_fn, config=config, warm_start_from=str(tmp_path / "0"))
    train(estimator, [1, 2])
    start = {"weight": trained([1, 1])["weight"], "text": b""}
    assert_saved(tmp_path / "warm", trained([1, 2], start=start))


@on(2)
@on_one_version
def test_the_hooks_need_no_config_of_ours(tmp_path):
    folder = str(tmp_path / "0") if hvd.rank() == 0 else None
    config = tf.estimator.RunConfig(folder, session_config=hvd.session_config())
    estimator = tf.estimator.Estimator(model_fn, config=config)
    train(estimator, [1, 4], hooks=[hvd.JoinHook()])
    hooks = [hvd.CombineMetricsHook(), hvd.CombineMetricsHook()]
    assert_evaluates(estimator.evaluate(own_share, hooks=hooks), trained([1, 4]))
    assert_saved(tmp_path / "0", trained([1, 4]))

    # As in a later job that only evaluates, with no shared disk.
    estimator = make(tmp_path, is_shared=False)
    if hvd.rank() == 1:
        for call in (estimator.evaluate, estimator.predict):
            with pytest.raises(ValueError, match="Rank 1 finds no checkpoint in .*1'"):
                call(whole_set)
    results = estimator.evaluate(lambda: whole_set().take(5 * hvd.rank()), hooks=hooks)
    assert_evaluates(results, trained([1, 4]))


@on(2)
def test_a_canned_estimator(tmp_path):
    def inputs(function):
        return lambda: function().map(lambda x, y: ({"x": tf.cast(x, tf.float32)}, y))

    estimator = tf.estimator.LinearClassifier(
        [tf.feature_column.numeric_column("x", 3)],
        optimizer=lambda: hvd.DistributedOptimizer(
            v1.train.GradientDescentOptimizer(0.1)
            if tf.__version__ < "2"
            else tf.keras.optimizers.legacy.SGD(0.1)
        ),
        config=hvd.run_config(str(tmp_path / str(hvd.rank()))),
    )
    estimator.train(inputs(lambda: uneven.share([2, 4])), [hvd.BroadcastGlobalVariablesHook(0)])
    results = estimator.evaluate(inputs(own_share), hooks=[hvd.CombineMetricsHook()])
    expected = estimator.evaluate(inputs(whole_set))
    assert results == pytest.approx(expected, rel=1e-5)
    assert {"auc", "accuracy_baseline"} < set(results) and results["global_step"] == 4

    scale, weight = 4 if tf.__version__ < "2" else 1, np.zeros(4)  # 1.15 sums a batch's losses
    for step in range(4):
        batches = [uneven.batch(rank, step) for rank in range(step >= 2, 2)]
        batches = [(np.c_[x, np.ones(4)], y) for x, y in batches]
        weight -= sum(x.T @ (uneven.sigmoid(x @ weight) - y) for x, y in batches) * 0.1 * scale / 8
    saved = estimator.get_variable_value("linear/linear_model/x/weights")
    assert_allclose(saved[:, 0], weight[:3], rtol=1e-4)


@on(2)
@on_one_version
def test_what_is_refused_on_every_rank(tmp_path):
    def with_largest(features, labels, mode):
        largest = v1.Variable(0.0, dtype=tf.float64, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        update = largest.assign(tf.maximum(largest, tf.reduce_max(features)))
        metrics = {"largest": (tf.identity(largest), update)}
        return model_fn(features, labels, mode)._replace(eval_metric_ops=metrics)

    estimator = make(tmp_path, function=with_largest, save_checkpoints_secs=None)
    with pytest.raises(ValueError, match="metric 'largest' cannot be combined"):
        estimator.evaluate(own_share, hooks=[hvd.CombineMetricsHook()])
    with pytest.raises(ValueError, match="saving_listeners need checkpoints"):
        train(make(tmp_path, save_checkpoints_secs=None), [1, 1], saving_listeners=[Listener()])
    with tf.Graph().as_default(), pytest.raises(ValueError, match="call hvd.combine_metrics"):
        hvd.MonitoredTrainingSession(hooks=[hvd.CombineMetricsHook()])
