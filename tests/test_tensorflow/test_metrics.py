"""The metrics of a v1 graph over all ranks' examples, against one process on the whole set."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, session, v1
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

RANDOM = np.random.RandomState(0)
SCORES = RANDOM.rand(40).astype(np.float32)
LABELS = (RANDOM.rand(40) < SCORES).astype(np.float32)


def state(name, start=0.0, **options):
    return v1.Variable(start, name=name, collections=[v1.GraphKeys.LOCAL_VARIABLES], **options)


def sums(labels, scores):
    rounded = tf.round(scores)
    from_one, by_assign = state("from_one", 1.0), state("by_assign", use_resource=True)
    called, chosen = (state(x, use_resource=True) for x in ("called", "chosen"))
    total = tf.reduce_sum(scores)
    return {
        "auc": v1.metrics.auc(labels, scores),
        "accuracy": v1.metrics.accuracy(labels, rounded),
        "rmse": v1.metrics.root_mean_squared_error(labels, scores),
        "precisions": v1.metrics.precision_at_thresholds(labels, scores, [0.3, 0.7]),
        "iou": v1.metrics.mean_iou(labels, rounded, 2),
        "per class": v1.metrics.mean_per_class_accuracy(labels, rounded, 2),
        "from one": (tf.identity(from_one), from_one.assign_add(total)),
        "by assign": (by_assign + 0, by_assign.assign(total + by_assign)),
        "called": (called + 0, tf.function(lambda x: called.assign_add(x))(total)),
        "chosen": (chosen + 0, tf.cond(total > 0, lambda: chosen.assign_add(total), lambda: total)),
    }


@on(2, 3)
def test_the_states_of_unequal_shares_add_up():
    with session() as s:
        labels, scores = (v1.placeholder(tf.float32, [None]) for _ in range(2))
        metrics = sums(labels, scores)
        values, updates = ({key: x[i] for key, x in metrics.items()} for i in range(2))
        reset = v1.local_variables_initializer()
        s.graph.finalize()

        def evaluate(start, stop):
            s.run(reset)
            for first in range(start, stop, 6):
                rows = slice(first, min(first + 6, stop))
                s.run(updates, {labels: LABELS[rows], scores: SCORES[rows]})
            return s.run(values)

        expected = evaluate(0, 40)
        assert expected["accuracy"] == pytest.approx(np.mean(SCORES.round() == LABELS))
        for ends in ([0, 7, 8], [0, 0, 25]):  # in the second, rank 0 has no example
            own = evaluate(*[*ends[: hvd.size()], 40][hvd.rank() :][:2])
            for _ in range(2):
                results = hvd.combine_metrics(metrics, s)
                for key in metrics:
                    assert_allclose(results[key], expected[key], rtol=1e-5, err_msg=key)
                    assert_array_equal(s.run(values[key]), own[key])
        assert hvd.combine_metrics(metrics["auc"]) == results["auc"]
        assert hvd.combine_metrics([metrics["rmse"]] * 2) == [results["rmse"]] * 2


def not_sums(x):
    def pair(update, **options):
        variable = state("state", **options)
        return variable + 0, update(variable)

    other = state("other")
    for kind in ({"use_resource": True}, {"use_resource": False}):
        yield pair(lambda v: v.assign(tf.maximum(v, x)), **kind)
        yield pair(lambda v: v.assign(x), **kind)
        yield pair(lambda v: v.assign(x - v), **kind)
        yield pair(lambda v: v.assign_add(0.1 * (x - v)), **kind)
        yield pair(lambda v: v.assign_add(other.assign_add(x)), **kind)
    resource = {"use_resource": True}
    yield pair(lambda v: tf.cond(v < 1, lambda: v.assign_add(x), lambda: x), **resource)
    yield pair(lambda v: tf.function(lambda: v.assign(2 * v + x))(), **resource)
    seen = []
    yield v1.py_func(lambda: np.median(seen), [], tf.float64), v1.py_func(seen.append, [x], [])


@on(2)
@pytest.mark.parametrize("version", [1, 2])
def test_a_state_that_is_no_sum_is_refused_by_name(version):
    with control_flow(version), session():
        x = v1.placeholder(tf.float32, [])
        for metric in not_sums(x):
            with pytest.raises(ValueError, match="metric 'odd' cannot be combined"):
                hvd.combine_metrics({"mean": v1.metrics.mean(x), "odd": metric})


@on(2)
def test_bad_arguments():
    with tf.Graph().as_default():
        metric = v1.metrics.auc(tf.ones(1), tf.ones(1), num_thresholds=3 + hvd.rank())
        with pytest.raises(ValueError, match="needs the session"):
            hvd.combine_metrics(metric)
        with pytest.raises(TypeError, match="Expected a Keras metric or a .* pair, not <tf.Tensor"):
            hvd.combine_metrics(metric[0])
        differ = "ranks 0 and 1 has variable 0 of .* shape .3."
        with v1.train.MonitoredSession() as s, pytest.raises(ValueError, match=differ):
            hvd.combine_metrics(metric, s)
    with pytest.raises(ValueError, match="outside the tf.function"):
        tf.function(lambda: hvd.combine_metrics([]))()
