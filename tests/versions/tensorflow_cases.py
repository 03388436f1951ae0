"""TensorFlow without Keras. The job is eager on 2.x, and in graph mode on 1.15."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf
from harness import slow_links
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd
from versions import data
from versions.cases import ABSENT, REFUSED
from versions.data import HALVES, STEPS, assert_same, own_batches, whole_batches

v1 = tf.compat.v1
v1.logging.set_verbosity(v1.logging.ERROR)
VERSION = tuple(map(int, tf.__version__.split(".")[:2]))


def adam():
    return v1.train.AdamOptimizer(0.01, epsilon=1e-3)


def variables(seed, **options):
    return [
        v1.Variable(value, name=f"kernel_{i}", **options)
        for i, value in enumerate(data.initial_weights(seed))
    ]


def loss_of(weights, inputs, targets):
    outputs = tf.matmul(tf.tanh(tf.matmul(inputs, weights[0])), weights[1])
    return tf.reduce_mean(tf.square(outputs - targets))


def placeholders():
    return tuple(v1.placeholder(tf.float32, [None, data.WIDTHS[i]]) for i in (0, 2))


def train(make_optimizer, batches, seed=0, start=v1.train.MonitoredTrainingSession, **options):
    with tf.Graph().as_default():
        weights, batch = variables(seed, **options), placeholders()
        loss = loss_of(weights, *batch)
        step = make_optimizer().minimize(loss, v1.train.get_or_create_global_step())
        with start() as s:
            for values in batches:
                s.run(step, {batch: values})
            return s.run(weights)


def distributed(make_optimizer=adam, **options):
    return lambda: hvd.DistributedOptimizer(make_optimizer(), **options)


def train_together(make_optimizer, batches, folder=None, **options):
    """The ranks start from different weights."""
    start = functools.partial(hvd.MonitoredTrainingSession, checkpoint_dir=folder)
    return train(make_optimizer, batches, hvd.rank(), start, **options)


@functools.lru_cache(maxsize=None)
def one_process():
    return train(adam, whole_batches())


@contextlib.contextmanager
def default_mode():
    """Yields a function that gives the values of tensors, once the variables exist."""
    if tf.executing_eagerly():
        yield lambda tensors: tf.nest.map_structure(lambda x: x.numpy(), tensors)
        return
    with tf.Graph().as_default(), v1.Session() as s:
        initialize = functools.lru_cache()(lambda: s.run(v1.global_variables_initializer()))
        yield lambda tensors: (initialize(), s.run(tensors))[1]


def collectives(_):
    rank = hvd.rank()

    def calls(x):
        with tf.GradientTape() as recorder:
            recorder.watch(x)
            total = hvd.allreduce(x * x, op=hvd.Sum)
        hvd.barrier()
        return {
            "allreduce": total,
            "gradient": recorder.gradient(total, x),
            "allgather": hvd.allgather(x[: rank + 1]),
            "alltoall": hvd.alltoall(x),
            "reducescatter": hvd.reducescatter(x, op=hvd.Sum),
            "broadcast": hvd.broadcast(tf.constant([f"from {rank}"]), 1),
        }

    inputs = np.array([[1, 2], [3, 5]], np.float32)
    expected = {
        "allreduce": (inputs**2).sum(0),
        "gradient": 4 * inputs[rank],
        "allgather": [1, 3, 5],
        "alltoall": inputs[:, rank],
        "reducescatter": [inputs[:, rank].sum()],
        "broadcast": [b"from 1"],
    }
    with default_mode() as values_of:
        for function in (calls, tf.function(calls)):
            for name, value in values_of(function(tf.constant(inputs[rank]))).items():
                assert_array_equal(value, expected[name], name)
        with pytest.raises(tf.errors.FailedPreconditionError, match="rank 1 has shape"):
            values_of(hvd.allreduce(tf.ones([rank + 1])))


def collectives_in_loops(_):
    def loop(body, start):
        return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, body(i, x)), (0, start))[1]

    def add(i, j, total):
        term = functools.partial(hvd.allreduce, (3 * i + j) * (hvd.rank() + 1), op=hvd.Sum)
        return total + tf.cond(j > 0, term, lambda: 0)

    def nested():
        return loop(lambda i, total: loop(functools.partial(add, i), total), 0)

    expected = sum(3 * (3 * i + j) for i in range(3) for j in (1, 2))
    with tf.Graph().as_default(), v1.Session() as s:
        assert s.run(nested()) == expected
    with default_mode() as values_of:
        assert values_of(tf.function(nested, autograph=False)()) == expected

    def with_gradient():
        x = tf.constant(1.0 + hvd.rank())
        y = loop(lambda _, x: loop(lambda _, x: hvd.allreduce(x, op=hvd.Sum), x), x)
        return [y, *tf.gradients(y, x)]

    with tf.Graph().as_default(), v1.Session() as s:
        assert s.run(with_gradient()) == [3 * 2**8, 2**9]


def session(_):
    for use_resource in (False, True):
        weights = train_together(distributed(), own_batches(), use_resource=use_resource)
        assert_same(weights, one_process())


def accumulation(_, make_optimizer=adam):
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    weights = train_together(distributed(make_optimizer, **options), own_batches(passes=2))
    assert_same(weights, one_process())


def accumulation_with_a_loss_scale(folder):
    names = v1.train.experimental if VERSION < (2, 4) else v1.mixed_precision
    accumulation(folder, lambda: names.MixedPrecisionLossScaleOptimizer(adam(), "dynamic"))


def sharding(_):
    for use_resource in (False, True):
        weights = train_together(
            distributed(sharded=True), own_batches(), use_resource=use_resource
        )
        assert_same(weights, one_process())


def check_fewer_bytes(rank, period):
    with tf.Graph().as_default(), v1.Session() as s:
        weights = {name: v1.Variable(x, name=name) for name, x in slow_links.start().items()}
        batch = {name: v1.placeholder(tf.float32, x.shape) for name, x in weights.items()}
        loss = tf.add_n([tf.reduce_sum(tf.sin(x * batch[name])) for name, x in weights.items()])
        plain = v1.train.MomentumOptimizer(slow_links.RATE, slow_links.MOMENTUM)
        optimizer = hvd.DistributedOptimizer(plain, **slow_links.options(hvd, rank, period))
        step, joining = optimizer.minimize(loss), hvd.join()
        s.run(v1.global_variables_initializer())
        for number in range(STEPS):
            s.run(step, {batch[k]: x for k, x in slow_links.batch(number, hvd.rank()).items()})
        s.run(joining)
        slow_links.assert_right(s.run(weights), slow_links.expected(range(STEPS), rank, period))


def low_rank(_):
    check_fewer_bytes(slow_links.RANK, 1)


def sync_every(_):
    for rank in (None, slow_links.RANK):
        check_fewer_bytes(rank, 3)


def tables(folder):
    """Only rank 0 sees the checkpoint, from which a second session goes on."""

    def run(is_sharded, batches):
        with tf.Graph().as_default():
            ids, counter = v1.placeholder(tf.int64, [None]), v1.train.get_or_create_global_step()
            if is_sharded:
                vectors = hvd.ShardedEmbedding(*data.TABLE.shape, data.TABLE, "users")(ids)
            else:
                vectors = tf.gather(v1.Variable(data.TABLE, name="users"), ids)
            optimizer = distributed()() if is_sharded else adam()
            step = optimizer.minimize(tf.reduce_mean(vectors**2), counter)
            start = (hvd if is_sharded else v1.train).MonitoredTrainingSession
            path = str(folder / f"{is_sharded} {hvd.rank()}")
            with start(checkpoint_dir=path) as s:
                for batch in batches:
                    s.run(step, {ids: batch})
        return path

    own = data.IDS[:, hvd.rank() :: 2]
    paths = [run(True, own[:2]), run(True, own[2:]), run(False, data.IDS)][1:]
    for name in ["users", "users/Adam"] if hvd.rank() == 0 else []:
        np.testing.assert_allclose(*(tf.train.load_variable(x, name) for x in paths), atol=1e-5)


def resuming(folder):
    """A sharded job saves, and an ordinary one goes on. Only rank 0 sees the checkpoint."""
    for steps, sharded in zip(HALVES, (True, False)):
        own_folder = str(folder / str(hvd.rank()))
        weights = train_together(distributed(sharded=sharded), own_batches(steps), own_folder)
    assert_same(weights, one_process())


def resuming_from_objects(folder):
    """To ``tf.train.Checkpoint``, the distributed optimizer is the one that it wraps."""

    def go_on(make_optimizer, batches, path=None):
        with tf.Graph().as_default(), v1.Session() as s:
            weights, batch = variables(0, use_resource=True), placeholders()
            optimizer = make_optimizer()
            step = optimizer.minimize(loss_of(weights, *batch))
            checkpoint = tf.train.Checkpoint(a=weights[0], b=weights[1], optimizer=optimizer)
            checkpoint.restore(path).initialize_or_restore(s)
            for values in batches:
                s.run(step, {batch: values})
            return s.run(weights), checkpoint.save(str(folder / f"{hvd.rank()}" / "model"))

    _, path = go_on(distributed(), own_batches(range(3)))
    _, path = go_on(adam, whole_batches(range(3, 6)), path)
    weights, _ = go_on(distributed(), own_batches(range(6, STEPS)), path)
    assert_same(weights, one_process())


def estimator(folder):
    if VERSION >= (2, 16):
        with pytest.raises(ImportError, match=f"TensorFlow {tf.__version__} has no Estimator"):
            hvd.run_config()
        return REFUSED

    def model_fn(features, labels, mode):
        loss = loss_of(variables(hvd.rank()), features, labels)
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = {"mean": v1.metrics.mean(labels)}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        step = hvd.DistributedOptimizer(adam()).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    def input_fn():
        return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*own_batches()))))

    model = tf.estimator.Estimator(model_fn, config=hvd.run_config(model_dir=str(folder)))
    results, _ = tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(input_fn, hooks=[hvd.BroadcastGlobalVariablesHook(0)]),
        tf.estimator.EvalSpec(input_fn, steps=None, hooks=[hvd.CombineMetricsHook()]),
    )
    assert results["global_step"] == STEPS
    assert_allclose(results["mean"], data.TARGETS.mean(), atol=1e-6)
    assert_same([model.get_variable_value(f"kernel_{i}") for i in range(2)], one_process())


def train_with_a_tape(**compiling):
    with default_mode() as values_of:
        weights, optimizer = variables(hvd.rank(), use_resource=True), adam()

        @tf.function(**compiling)
        def step(inputs, targets):
            with hvd.DistributedGradientTape(tf.GradientTape()) as recorder:
                loss = loss_of(weights, inputs, targets)
            optimizer.apply_gradients(zip(recorder.gradient(loss, weights), weights))
            return loss

        @tf.function
        def broadcast():
            hvd.broadcast_variables(weights, 0)
            return tf.constant(0)

        calls = [broadcast, *(functools.partial(step, *batch) for batch in own_batches())]
        # A graph must have all its variables before the first run.
        for result in [call() for call in calls]:
            values_of(result)
        return values_of(weights)


def tape(_):
    assert_same(train_with_a_tape(), one_process())


def jit_compile(_):
    if VERSION < (2, 1):
        return ABSENT
    if VERSION < (2, 15):
        option = "jit_compile" if VERSION >= (2, 5) else "experimental_compile"
        with pytest.raises(ValueError, match="XLA cannot compile the allreduce.*2.15"):
            train_with_a_tape(**{option: True})
        return REFUSED
    compiled = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum), jit_compile=True)
    assert compiled(tf.constant(hvd.rank() + 1.0)).numpy() == 3
    assert "hvd_tf_stage" in compiled.experimental_get_compiler_ir(tf.constant(1.0))("hlo")
    assert_same(train_with_a_tape(jit_compile=True), one_process())


def xla_experimental_compile(_):
    with tf.Graph().as_default(), v1.Session() as s:
        x = v1.placeholder(tf.float32, [2])
        y = tf.xla.experimental.compile(lambda x: 2 * hvd.allreduce(x * x, op=hvd.Sum) + 1, [x])
        assert_array_equal(s.run(y, {x: [hvd.rank(), 3]}), [[3, 37]])


def join(_):
    """Rank 0 has half as many batches. An average still divides by both ranks."""
    batches = own_batches(HALVES[0] if hvd.rank() == 0 else range(STEPS))
    with tf.Graph().as_default():
        weights, batch = variables(hvd.rank()), placeholders()
        step = hvd.DistributedOptimizer(adam()).minimize(loss_of(weights, *batch))
        joining = hvd.join()
        with hvd.MonitoredTrainingSession() as s:
            for values in batches:
                s.run(step, {batch: values})
            assert s.run(joining) == 1
            joined = s.run(weights)
    assert_same(joined, train(adam, data.batches_with_a_join()))


def export(_):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [2], "x")
        inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=3.0))
        tf.identity(hvd.allgather(inner(x)), "y")
    plain = hvd.strip_collectives(graph.as_graph_def())
    nodes = [*plain.node, *(node for each in plain.library.function for node in each.node_def)]
    assert not [node.op for node in nodes if node.op.startswith("HvdTf")]
    with tf.Graph().as_default(), v1.Session() as s:
        tf.import_graph_def(plain, name="")
        assert_allclose(s.run("y:0", {"x:0": [1, 2]}), [3, 6])
