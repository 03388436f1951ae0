"""`low_rank` and `sync_every` with v1 optimizers, against NumPy."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from harness import slow_links as task
from harness.graphs import control_flow, session, v1
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

pytestmark = pytest.mark.legs("tf1.15", "latest")
each_case = pytest.mark.parametrize("rank, sync_every", task.CASES)


def loss_of(weights, batch):
    return tf.add_n([tf.reduce_sum(tf.sin(weights[name] * batch[name])) for name in task.SHAPES])


def momentum():
    return v1.train.MomentumOptimizer(task.RATE, task.MOMENTUM)


def distributed(rank, sync_every, optimizer=None, **options):
    options = {**task.options(hvd, rank, sync_every), **options}
    return hvd.DistributedOptimizer(optimizer or momentum(), **options)


def new_weights(is_resource=True):
    return {k: v1.Variable(x, name=k, use_resource=is_resource) for k, x in task.start().items()}


class Model:
    def __init__(self, optimizer, is_resource=True):
        self.weights = new_weights(is_resource)
        self.batch = {k: v1.placeholder(tf.float32, x, f"{k}_in") for k, x in task.SHAPES.items()}
        self.factor = v1.placeholder_with_default(1.0, [])
        loss = loss_of(self.weights, self.batch) * self.factor
        self.step = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        self.join = hvd.join()

    def feed(self, step):
        return {self.batch[name]: x for name, x in task.batch(step, hvd.rank()).items()}

    def train(self, s, steps):
        for step in steps:
            s.run(self.step, self.feed(step))

    def result(self, s):
        s.run(self.join)
        return s.run(self.weights)


@on(2, "2+1")
@each_case
def test_a_session_that_initializes_only_its_global_variables(rank, sync_every):
    with session() as s:
        model = Model(distributed(rank, sync_every), is_resource=hvd.size() == 3)
        s.graph.add_to_collection("init", v1.global_variables_initializer())
        assert not v1.local_variables()
        s.graph.finalize()
        s.run(s.graph.get_collection("init"))
        model.train(s, range(10))
        task.assert_right(model.result(s), task.expected(range(10), rank, sync_every))


@on(2)
@each_case
def test_an_eager_optimizer(rank, sync_every):
    weights, optimizer = new_weights(), distributed(rank, sync_every)
    for step in range(10):
        batch = task.batch(step, hvd.rank())
        optimizer.minimize(lambda: loss_of(weights, batch), var_list=[*weights.values()])  # noqa: B023
    hvd.join()
    actual = {name: weight.numpy() for name, weight in weights.items()}
    task.assert_right(actual, task.expected(range(10), rank, sync_every))


@on(2)
@pytest.mark.parametrize("rank, sync_every", task.CASES[::2])
def test_steps_in_a_loop_of_the_graph(rank, sync_every):
    with session() as s, control_flow(1):
        weights, optimizer = new_weights(), distributed(rank, sync_every)
        batches = [task.batch(step, hvd.rank()) for step in range(8)]
        stacked = {name: tf.constant(np.stack([x[name] for x in batches])) for name in weights}

        def body(step):
            with tf.control_dependencies([step]):
                loss = loss_of(weights, {name: each[step] for name, each in stacked.items()})
            with tf.control_dependencies([optimizer.minimize(loss)]):
                return step + 1

        loop = tf.while_loop(lambda step: step < 8, body, [0])
        s.run(v1.global_variables_initializer())
        s.run(loop)
        s.run(hvd.join())
        task.assert_right(s.run(weights), task.expected(range(8), rank, sync_every))


@on(2)
@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize("rank, sync_every", task.CASES[:2])
def test_overflows_and_changes_of_scale_leave_no_trace(place, rank, sync_every):
    def scaled(optimizer):
        scale = v1.train.experimental.DynamicLossScale(1024, increment_period=2)
        return v1.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale)

    with session() as s:
        inner = distributed(rank, sync_every, scaled(momentum()) if place == "inside" else None)
        model = Model(inner if place == "inside" else scaled(inner))
        s.run(v1.global_variables_initializer())
        for step in range(10):
            factor = np.inf if step in (3, 4) and hvd.rank() == 1 else 1
            s.run(model.step, {**model.feed(step), model.factor: factor})
        ends = [5] if place == "inside" else []  # there, a skipped step counts towards its round
        wanted = task.expected([0, 1, 2, 5, 6, 7, 8, 9], rank, sync_every, ends=ends)
        task.assert_right(model.result(s), wanted)


@on(2)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_gradient_of_low_rank_arrives_whole_even_after_one_of_zeros(dtype):
    """Its first rows are zero, which is where a basis for zeros would look."""
    grad = np.outer(np.arange(30) >= 10, np.arange(20) / 16).astype(dtype)
    with session() as s:
        weight, factor = v1.Variable(np.zeros_like(grad)), v1.placeholder(dtype, [])
        loss = tf.reduce_sum(weight * grad * factor)
        ((reduced, _),) = distributed(2, 1).compute_gradients(loss)
        s.run(v1.global_variables_initializer())
        assert not s.run(reduced, {factor: 0}).any()
        assert_allclose(s.run(reduced, {factor: 2 * hvd.rank()}), grad, atol=2e-3)


@on(2)
@pytest.mark.parametrize("is_resource", [False, True])
def test_weights_that_are_loaded_during_a_round_are_not_approximated(is_resource):
    with session() as s:
        model = Model(distributed(task.RANK, 3), is_resource)
        load = [x.assign(5 * task.start()[name]) for name, x in model.weights.items()]
        s.run(v1.global_variables_initializer())
        model.train(s, range(4))
        s.run(load)
        model.train(s, [4])
        everyones = hvd.allgather_object(s.run(model.weights))
        means = {name: np.mean([x[name] for x in everyones], 0) for name in task.SHAPES}
        task.assert_right(model.result(s), means, 1e-6)


@on(2)
def test_changes_in_16_bits():
    with session() as s:
        model = Model(distributed(None, 3, compression=hvd.Compression.fp16))
        s.run(v1.global_variables_initializer())
        model.train(s, range(10))
        actual, exact = model.result(s), task.expected(range(10), None, 3)
        task.assert_right(actual, exact, 2e-3)
        assert np.abs(actual["kernel"] - exact["kernel"]).max() > 1e-5


@on(2)
@each_case
def test_the_last_checkpoint_is_ordinary_and_combined(rank, sync_every, tmp_path):
    """The saver has already written the last step when the session ends."""
    with tf.Graph().as_default():
        model = Model(distributed(rank, sync_every))
        with hvd.MonitoredTrainingSession(
            checkpoint_dir=str(tmp_path), save_checkpoint_steps=5
        ) as s:
            model.train(s, range(10))
    hvd.barrier()
    path = tf.train.latest_checkpoint(str(tmp_path))
    with session() as s:  # one process, with a plain optimizer
        model = Model(momentum())
        names = {each.op.name for each in v1.global_variables()}
        assert {name for name, _ in tf.train.list_variables(path)} == names
        v1.train.Saver().restore(s, path)
        task.assert_right(s.run(model.weights), task.expected(range(10), rank, sync_every))


@on(3)
@pytest.mark.parametrize("rank, sync_every", task.CASES[2:])
def test_a_job_of_another_size_resumes(rank, sync_every, tmp_path):
    pair = hvd.add_process_set([0, 1])
    with session() as s:
        model = Model(distributed(rank, sync_every, process_set=pair))
        s.run(v1.global_variables_initializer())
        model.train(s, range(4))
        saved = model.result(s)
        if hvd.rank() == 0:
            v1.train.Saver().save(s, str(tmp_path / "model"))
    hvd.remove_process_set(pair)
    saved = hvd.broadcast_object(saved)
    assert_allclose(saved["kernel"], task.expected(range(4), rank, 3, size=2)["kernel"], atol=2e-4)
    with tf.Graph().as_default():
        model = Model(distributed(rank, sync_every))
        with hvd.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as s:
            task.assert_right(s.run(model.weights), saved, 0)
            model.train(s, range(4, 10))
            assert s.run(v1.train.get_global_step()) == 10
            after = s.run(model.weights)
    task.assert_right(after, after)
    assert np.abs(after["kernel"] - saved["kernel"]).max() > 0.1


@on(2)
def test_an_imported_graph_still_combines():
    with tf.Graph().as_default():
        original = Model(distributed(task.RANK, 3))
        exported = v1.train.export_meta_graph()
    with session() as s:
        v1.train.import_meta_graph(exported)
        s.run(v1.global_variables_initializer())
        (train,) = v1.get_collection(v1.GraphKeys.TRAIN_OP)
        for step in range(6):
            s.run(train, {each.name: x for each, x in original.feed(step).items()})
        actual = s.run({each.op.name: each for each in v1.trainable_variables()})
    task.assert_right(actual, task.expected(range(6), task.RANK, 3))


@on(2)
@pytest.mark.legs("tf1.15", "tf2.15")
@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="this TensorFlow has no Estimator")
@pytest.mark.parametrize("extra", [0, 1])
def test_an_estimator_saves_combined_weights(extra, tmp_path):
    def model_fn(features, mode):
        loss = loss_of(new_weights(), features)
        step = distributed(None, 4).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    def input_fn():
        batches = [task.batch(step, hvd.rank()) for step in range(6 + extra * hvd.rank())]
        stacked = {name: np.stack([each[name] for each in batches]) for name in task.SHAPES}
        return tf.data.Dataset.from_tensor_slices(stacked)

    config = hvd.run_config(model_dir=str(tmp_path), save_checkpoints_steps=5)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    estimator.train(input_fn, hooks=[hvd.BroadcastGlobalVariablesHook(0)])
    at_5 = tf.train.load_checkpoint(str(tmp_path / "model.ckpt-5"))
    task.assert_right(
        {x: at_5.get_tensor(x) for x in task.SHAPES}, task.expected(range(5), None, 4)
    )
    last = {name: estimator.get_variable_value(name) for name in task.SHAPES}
    task.assert_right(last, task.expected(range(6), None, 4, ends=[4]), 0.5 if extra else 2e-4)
    assert estimator.get_variable_value("global_step") == 6 + extra


@on("2+1")
@pytest.mark.parametrize("rank, sync_every, gain", [(4, 1, 30), (None, 8, 7), (4, 8, 200)])
def test_fewer_bytes_cross_the_link(rank, sync_every, gain):
    with session() as s:
        weight = v1.Variable(tf.ones([512, 512]))
        loss = tf.reduce_sum(weight * tf.random.normal([512, 512]))
        step = distributed(rank, sync_every, check_replicas=False).minimize(loss)
        s.run(v1.global_variables_initializer())
        for _ in range(2):  # the first round travels whole
            before = task.bytes_sent()
            for _ in range(16):
                s.run(step)
        assert 0 < task.bytes_sent() - before < 16 * 4 * 512**2 / gain


@on(2)
def test_a_loop_that_ends_in_a_round_without_a_join_is_reported():
    def train():
        with session() as s:
            model = Model(distributed(None, 3))
            s.run(v1.global_variables_initializer())
            model.train(s, range(5))

    with pytest.warns(UserWarning, match=r"the last 2 updates were never combined.*hvd\.join\(\)"):
        train()
        gc.collect(), gc.collect()


@on(2)
def test_the_explicit_check_of_replicas_ends_the_round_first():
    with tf.Graph().as_default():
        model = Model(distributed(None, 3))
        with hvd.MonitoredTrainingSession(hooks=[hvd.CheckReplicasHook(4)]) as s:
            model.train(s, range(5))
            actual = s.run_step_fn(lambda step_context: step_context.session.run(model.weights))
    task.assert_right(actual, task.expected(range(5), None, 3, ends=[0]))


@on(2)
def test_bad_values_are_named():
    low_rank = hvd.Compression.low_rank
    for bad in (0, -1, 2.5, "4", None, True):
        with pytest.raises(ValueError, match=f"rank of low_rank .* not {bad!r}"):
            low_rank(bad)
        with pytest.raises(ValueError, match=f"sync_every .* not {bad!r}"):
            hvd.DistributedOptimizer(momentum(), sync_every=bad)
    with pytest.raises(ValueError, match="needs a rank"):
        hvd.DistributedOptimizer(momentum(), compression=low_rank)
    with pytest.raises(ValueError, match=r"low_rank\(2\).* only DistributedOptimizer"):
        hvd.allreduce(tf.ones([9, 9]), compression=low_rank(2))
    with pytest.raises(ValueError, match=r"low_rank\(2\).* only DistributedOptimizer"):
        hvd.DistributedGradientTape(tf.GradientTape(), compression=low_rank(2))


@on(2)
def test_many_small_gradients_share_ops_where_all_are_applied():
    with session() as s:
        order = np.random.RandomState(hvd.rank()).permutation(40)
        weights = {i: v1.Variable(np.zeros(3, "f"), name=f"w{i}") for i in order}
        loss = tf.add_n([tf.reduce_sum(x) * float(i + 2 * hvd.rank()) for i, x in weights.items()])
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))

        def count():
            return sum(op.type == "HvdTfAllreduce" for op in s.graph.get_operations())

        step = optimizer.minimize(loss)
        assert count() == 1
        optimizer.compute_gradients(loss)  # of which a script may run only some
        assert count() == 41
        s.run(v1.global_variables_initializer())
        s.run(step)
        for i, value in s.run(weights).items():
            assert_array_equal(value, [-(i + 1)] * 3)
