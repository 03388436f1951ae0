"""Training on N ranks matches one process on the whole batch."""

import contextlib
import functools
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, session, v1
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import hvd_tf as hvd

BATCH, STEPS = 24, 6
IMAGES, LABELS = load_digits(return_X_y=True)
OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.05, 0.9),
    "adam": lambda: v1.train.AdamOptimizer(0.01, epsilon=1e-3),
}
SHAPES = {"kernel": (64, 10), "bias": (10,), "table": (17, 10), "unused": (3,)}


def initial(name):
    return np.random.RandomState(len(name)).normal(0, 0.1, SHAPES[name]).astype(np.float32)


def loss_of(weights, rows):
    """A linear model, with an embedding of one pixel for a sparse gradient."""
    images = tf.gather(IMAGES.astype(np.float32), rows)
    logits = tf.matmul(images / 16, weights["kernel"]) + weights["bias"]
    logits += tf.nn.embedding_lookup(weights["table"], tf.cast(images[:, 20], tf.int32))
    labels = tf.gather(LABELS, rows)
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )


def batch(step, is_shared):
    rows = np.arange(step * BATCH, (step + 1) * BATCH, dtype=np.int32)
    return rows[hvd.rank() :: hvd.size()] if is_shared else rows


def train(minimize, is_shared, passes=1, resource=True, order=SHAPES):
    with session() as s:
        weights = {
            n: v1.get_variable(n, initializer=initial(n), use_resource=resource) for n in order
        }
        rows = v1.placeholder(tf.int32, [None])
        global_step = v1.train.get_or_create_global_step()
        step_op = minimize(loss_of(weights, rows), weights, global_step)
        s.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for step in range(STEPS):
            for part in np.split(batch(step, is_shared), passes):
                s.run(step_op, {rows: part})
        assert s.run(global_step) == STEPS * passes
        return s.run(weights)


def plain(optimizer):
    return train(lambda loss, _, step: OPTIMIZERS[optimizer]().minimize(loss, step), False)


def assert_same_model(actual, expected, tolerance=1e-5):
    for name in SHAPES:
        assert_allclose(actual[name], expected[name], atol=tolerance, err_msg=name)
        replicas = hvd.allgather(actual[name][None]).numpy()
        assert (replicas == replicas[0]).all(), f"the ranks' {name} have different bits"
    assert_array_equal(actual["unused"], initial("unused"))
    assert np.abs(actual["table"] - initial("table")).max() > 5e-3


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    "optimizer, resource", [("sgd", False), ("momentum", True), ("adam", False)]
)
def test_training_matches_one_process(optimizer, resource):
    def minimize(loss, weights, step):
        if hvd.rank() == 0:  # shifts the names of this rank's ops
            v1.summary.histogram("gradient", tf.gradients(loss, weights["kernel"])[0])
        return hvd.DistributedOptimizer(OPTIMIZERS[optimizer]()).minimize(loss, step)

    order = sorted(SHAPES, reverse=hvd.rank() % 2)
    assert_same_model(train(minimize, True, resource=resource, order=order), plain(optimizer))


OPTIONS = {
    "dense": lambda weights: dict(sparse_as_dense=True),
    "predivide": lambda weights: dict(sparse_as_dense=True, gradient_predivide_factor=4.0),
    "two groups": lambda weights: dict(groups=2),
    "more groups than gradients": lambda weights: dict(groups=100),
    "listed groups": lambda w: dict(groups=[[w["bias"], w["table"]], [w["unused"]], []]),
    "fp16": lambda weights: dict(compression=hvd.Compression.fp16),
}


@on(3, "2+1")
@pytest.mark.parametrize("case", list(OPTIONS))
def test_options(case):
    def minimize(loss, weights, step):
        options = OPTIONS[case](weights)
        return hvd.DistributedOptimizer(OPTIMIZERS["sgd"](), **options).minimize(loss, step)

    assert_same_model(train(minimize, True), plain("sgd"), 2e-4 if case == "fp16" else 1e-5)


@on(1, 2, 4)
@pytest.mark.parametrize("version, resource", [(1, False), (2, False), (2, True)])
def test_three_backward_passes_with_a_none_gradient(version, resource):
    def minimize(loss, _, step):
        options = dict(sparse_as_dense=True, average_aggregated_gradients=True)
        wrapped = hvd.DistributedOptimizer(
            OPTIMIZERS["adam"](), backward_passes_per_step=3, **options
        )
        return wrapped.minimize(loss, step)

    with control_flow(version):
        assert_same_model(train(minimize, True, 3, resource), plain("adam"))


@on(2)
def test_clipping_sees_the_reduced_gradients():
    def clipped(optimizer):
        def minimize(loss, _, step):
            grads, variables = zip(*optimizer.compute_gradients(loss))
            grads = [grad if grad is None else tf.convert_to_tensor(grad) for grad in grads]
            return optimizer.apply_gradients(
                zip(tf.clip_by_global_norm(grads, 0.4)[0], variables), step
            )

        return minimize

    distributed = train(clipped(hvd.DistributedOptimizer(OPTIMIZERS["sgd"]())), True)
    assert_same_model(distributed, train(clipped(OPTIMIZERS["sgd"]()), False))


@on(2)
def test_a_gradient_leaves_before_the_backward_pass_ends():
    with session() as s:
        early, late = v1.Variable(1.0, name="early"), v1.Variable(1.0, name="late")
        never_fed = v1.placeholder(tf.float32, [])
        loss = early * (hvd.rank() + 1) + late * never_fed
        pairs = hvd.DistributedOptimizer(OPTIMIZERS["sgd"]()).compute_gradients(loss)
        s.run(v1.global_variables_initializer())
        assert s.run(pairs[0][0]) == 1.5


@on(2)
def test_two_optimizers_a_local_variable_and_slots():
    with session() as s:
        shared, own = v1.Variable(0.0, name="shared"), v1.Variable(0.0, name="own")
        loss = (shared + own) * (hvd.rank() + 1)
        first = hvd.DistributedOptimizer(OPTIMIZERS["momentum"]())
        second = hvd.DistributedOptimizer(OPTIMIZERS["sgd"](), op=hvd.Sum)
        first.register_local_var(own)
        first.minimize(loss)
        s.run(v1.global_variables_initializer())
        grads = [g for optimizer in (first, second) for g, _ in optimizer.compute_gradients(loss)]
        assert s.run(grads) == [1.5, (hvd.rank() + 1) / 2, 3, 3]
        assert first.get_name() == "DistributedMomentumOptimizer"
        assert first.get_slot_names() == ["momentum"]
        assert first.get_slot(shared, "momentum").name in [v.name for v in first.variables()]


@on(2)
@pytest.mark.parametrize("wrap", ["eager", "function"])
def test_eager_variables_that_share_a_name(wrap):
    weights = {name: tf.Variable(initial(name)) for name in SHAPES}
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS["sgd"]())

    def step(rows):
        optimizer.minimize(lambda: loss_of(weights, rows), var_list=list(weights.values()))

    run = tf.function(step) if wrap == "function" else step
    for i in range(STEPS):
        run(tf.constant(batch(i, True)))
    assert_same_model({name: v.numpy() for name, v in weights.items()}, plain("sgd"))


@on(1)
@pytest.mark.parametrize(
    "options, message",
    [
        ({"groups": 0}, "groups must be .*: 0"),
        ({"backward_passes_per_step": 0}, "not 0"),
        ({"op": 1, "gradient_predivide_factor": 2}, "needs op=Average, not Sum"),
        ({"gradient_predivide_factor": 0}, "must be positive, not 0"),
        ({"gradient_predivide_factor": "2"}, "must be positive, not '2'"),
        ({"backward_passes_per_step": 1.5}, "not 1.5"),
        ({"op": 9}, "not 9"),
        ({"op": 2, "average_aggregated_gradients": True}, "Adasum cannot go with"),
        ({"compression": "fp16"}, "but is 'fp16'"),
        ({"process_set": [0]}, r"not \[0\]"),
    ],
)
def test_bad_options(options, message):
    def minimize(loss, _, step):
        return hvd.DistributedOptimizer(OPTIMIZERS["sgd"](), **options).minimize(loss, step)

    with pytest.raises(ValueError, match=message):
        train(minimize, True)


@on(2)
def test_libraries_take_the_wrapper_for_horovods():
    text = str(hvd.DistributedOptimizer(v1.train.AdamOptimizer()))
    assert "horovod" in text and "horovod._keras" not in text


@on(2)
@pytest.mark.parametrize("is_eager", [True, False])
def test_an_object_checkpoint_restores_the_moments(is_eager):
    def train(wrap, steps, restored=None):
        with contextlib.nullcontext() if is_eager else session() as s:
            weight = v1.Variable([1.0, 2.0], name="weight", use_resource=True)
            optimizer = wrap(v1.train.AdamOptimizer(0.1))
            checkpoint = tf.train.Checkpoint(weight=weight, optimizer=optimizer)
            status = checkpoint.restore(restored)

            def minimize():
                return optimizer.minimize(lambda: tf.reduce_sum(weight**4), var_list=[weight])

            step = minimize if is_eager else functools.partial(s.run, minimize())
            status.initialize_or_restore(s)
            for _ in range(steps):
                step()
            if restored:
                status.assert_consumed()
            path = checkpoint.save(tempfile.mkdtemp(dir=folder) + "/model")
            return path, weight.numpy() if is_eager else s.run(weight)

    def plain(optimizer):
        return optimizer

    with tempfile.TemporaryDirectory() as folder:
        _, expected = train(plain, 6)
        ours = hvd.DistributedOptimizer
        for saving, resuming in [(ours, ours), (ours, plain), (plain, ours)]:
            path, _ = train(saving, 3)
            assert_allclose(train(resuming, 3, path)[1], expected, rtol=1e-6)
