"""Training with hvd.ShardedEmbedding, against plain TensorFlow on the whole batch."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd
from test_tensorflow.tables import (
    FIRST,
    STEPS,
    WIDTH,
    Model,
    assert_parts,
    batch,
    placeholders,
    whole_batch,
)

RULES = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "adam": lambda: v1.train.AdamOptimizer(0.1, epsilon=1e-3),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
}


def minimize(optimizer, loss):
    return optimizer.minimize(loss)


def clipped(optimizer, loss):
    grads, variables = zip(*optimizer.compute_gradients(loss))
    return optimizer.apply_gradients(zip(tf.clip_by_global_norm(grads, 0.3)[0], variables))


def clipped_by_value(optimizer, loss):
    grads, variables = zip(*optimizer.compute_gradients(loss))
    users = tf.clip_by_value(grads[0], -0.05, 0.05)
    return optimizer.apply_gradients(zip([users, *grads[1:]], variables))


def trained(is_sharded, rule, way, batches, **options):
    with session() as s:
        model = Model(is_sharded, ranks=1 if options.get("op") == hvd.Sum else None)
        optimizer = hvd.DistributedOptimizer(rule(), **options) if is_sharded else rule()
        inputs = placeholders()
        step = way(optimizer, model.loss(*inputs))
        s.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        if is_sharded:
            s.run(hvd.broadcast_global_variables(0))
        for each in batches:
            s.run(step, {inputs: tuple(each)})
        if is_sharded and way is minimize:
            s.run(hvd.check_replicas())
        return model, s.run(model.weights)


def compare(rule, way=minimize, steps=STEPS, **options):
    passes = options.get("backward_passes_per_step", 1)
    wholes = [whole_batch(*range(i, i + passes)) for i in range(0, steps, passes)]
    model, own = trained(True, rule, way, map(batch, range(steps)), **options)
    assert_parts(model, own, trained(False, rule, way, wholes)[1])


@on(2)
@pytest.mark.parametrize("rule", RULES)
def test_each_rule(rule):
    compare(RULES[rule])


@on(1, 2, 3, "2+1")
def test_clipping_by_the_global_norm():
    compare(RULES["momentum"], clipped, steps=10)  # past the first replica check


@on(2)
@pytest.mark.parametrize(
    "options",
    [
        dict(op=int(hvd.Sum)),
        dict(backward_passes_per_step=2),
        dict(sparse_as_dense=True, sharded=True, groups=2, gradient_predivide_factor=2.0),
    ],
    ids=str,
)
def test_options(options):
    compare(RULES["momentum"], clipped, **options)
    compare(RULES["adagrad"], clipped_by_value, **options)


@on(2)
@pytest.mark.legs("tf1.15")
@pytest.mark.skipif(tf.__version__ >= "2", reason="tf.contrib went with 1.15")
def test_the_rules_of_contrib():
    opt = tf.contrib.opt
    for kind in opt.LazyAdamOptimizer, opt.NadamOptimizer, opt.AdaMaxOptimizer:
        compare(lambda kind=kind: kind(0.1, epsilon=1e-3))

    def after_all(optimizer, loss):  # or their decay would race with the forward pass
        pairs = optimizer.compute_gradients(loss)
        with tf.control_dependencies([tf.group(pairs[0][0], pairs[1][0], pairs[2][0])]):
            return optimizer.apply_gradients(pairs)

    compare(lambda: opt.AdamWOptimizer(0.01, 0.1, epsilon=1e-3), after_all)
    compare(lambda: opt.MomentumWOptimizer(0.01, 0.1, 0.9), after_all)


@on(2)
@pytest.mark.parametrize("scaler_is_inside", [False, True])
def test_an_overflow_in_one_row_skips_the_step_on_all_ranks(scaler_is_inside):
    scaler = v1.train.experimental.MixedPrecisionLossScaleOptimizer
    with session() as s:
        table, slope = hvd.ShardedEmbedding(4, 1, np.zeros((4, 1))), v1.placeholder(tf.float32, [2])
        scale, sgd = v1.train.experimental.DynamicLossScale(8), RULES["sgd"]()
        wrap = hvd.DistributedOptimizer
        optimizer = wrap(scaler(sgd, scale)) if scaler_is_inside else scaler(wrap(sgd), scale)
        step = optimizer.minimize(table([0, 3])[:, 0] * slope)
        s.run(v1.global_variables_initializer())
        for first in 1, np.inf if hvd.rank() else 1, 1:
            s.run(step, {slope: [first, 10]})
        assert s.run(scale()) == 4
        assert_allclose(s.run(table([0, 1, 3]))[:, 0], [-0.2, 0, -2], rtol=1e-6)


@on(2)
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_tape(is_traced):
    def train(is_sharded, batches):
        model, optimizer = Model(is_sharded), RULES["adagrad"]()
        optimizer = hvd.DistributedOptimizer(optimizer) if is_sharded else optimizer

        def step(*inputs):
            with tf.GradientTape() as tape:
                loss = model.loss(*inputs)
            tape = hvd.DistributedGradientTape(tape) if is_sharded else tape
            grads = tf.clip_by_global_norm(tape.gradient(loss, model.weights), 0.3)[0]
            optimizer.apply_gradients(zip(grads, model.weights))

        step = tf.function(step, autograph=False) if is_traced else step
        for each in batches:
            step(*map(tf.constant, each))
        return model, [x.numpy() for x in model.weights]

    model, own = train(True, map(batch, range(2)))
    assert_parts(model, own, train(False, map(whole_batch, range(2)))[1])


@on(2, "2+1")
def test_ids_of_any_shape_in_many_tables():
    random = np.random.RandomState(0)
    values = [random.normal(size=random.randint(1, 40, 2)) for _ in range(9)]
    tables = [hvd.ShardedEmbedding(*x.shape, x, dtype=tf.float64) for x in values]
    random = np.random.RandomState(hvd.rank())
    for _ in range(4):
        shapes = [random.randint(0, 5, random.randint(4)) for _ in values]
        ids = [random.randint(len(x), size=shape) for x, shape in zip(values, shapes)]
        for vectors, whole, chosen in zip(hvd.grouped_lookup(tables, ids), values, ids):
            assert_array_equal(vectors, whole[chosen])
    ragged = tables[0](tf.ragged.constant([[0, 0], [], [0]], tf.int32))
    assert ragged.to_list() == [[list(values[0][0])] * count for count in (2, 0, 1)]


@on(2)
def test_the_first_blocks_take_turns():
    with session():
        tables = [hvd.ShardedEmbedding(10, 1) for _ in range(6)]
        assert sum(0 in table.own_rows for table in tables) == 3


@on(2)
@pytest.mark.parametrize("bad", [-1, -2, 23, 2**40])
def test_an_id_out_of_range(bad):
    table = hvd.ShardedEmbedding(23, WIDTH, FIRST["users"], name="users")
    message = f"'users' has the ids 0 to 22, but rank 1 looked up {bad}\\."
    ids = tf.constant([0, bad if hvd.rank() else 1], tf.int64)
    for given in ids, tf.SparseTensor([[0, 0], [0, 1]], ids, [1, 2]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            table(given)
    assert_array_equal(table([22]), FIRST["users"][22:])


@on(2)
def test_initializers_give_the_whole_tables_distribution():
    keras = tf.keras.initializers
    limit = np.sqrt(6 / (4000 + 8))
    with session() as s:
        v1.set_random_seed(1)
        given = [None, v1.glorot_uniform_initializer(seed=3), keras.get("glorot_uniform")]
        given += [v1.constant_initializer(2), lambda shape, dtype: tf.eye(*shape, dtype=dtype)]
        tables = [hvd.ShardedEmbedding(4000, 8, each) for each in given]
        s.run(v1.global_variables_initializer())
        *drawn, constant, eye = s.run([table(tf.range(4000)) for table in tables])
    for values, largest in zip(drawn, [0.05, limit, limit]):
        assert 0.99 * largest < np.abs(values).max() <= 1.0001 * largest
        assert len(np.unique(values, axis=0)) == 4000
    assert_array_equal(constant, np.full((4000, 8), 2))
    assert_array_equal(eye, np.eye(4000, 8))


@on(2)
def test_a_scope_reuses_a_table():
    with session():
        with v1.variable_scope("tower", reuse=v1.AUTO_REUSE):
            first, second = (hvd.ShardedEmbedding(5, 2, name="users") for _ in range(2))
        assert first.variable is second.variable


@on(2)
def test_ordinary_tables_accumulate_rows():
    def train(is_distributed, batches):
        with session() as s:
            model, inputs, optimizer = Model(False), placeholders(), RULES["momentum"]()
            model.factor = hvd.size() if is_distributed else 1
            if is_distributed:
                optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
            step = optimizer.minimize(model.loss(*inputs))
            s.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            for each in batches:
                s.run(step, {inputs: tuple(each)})
            assert all(np.size(x) <= WIDTH for x in s.run(v1.local_variables()))
            return s.run(model.weights)

    plain = train(False, [whole_batch(0, 1), whole_batch(2, 3)])
    for ours, expected in zip(train(True, map(batch, range(4))), plain):
        assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


class Normalizing(v1.train.GradientDescentOptimizer):
    def _resource_apply_sparse_duplicate_indices(self, grad, handle, indices):
        return handle.scatter_sub(tf.IndexedSlices(grad / tf.norm(grad), indices))


@on(2)
def test_refusals():
    def step(rule=RULES["sgd"], extra=lambda table: 0, **options):
        with session():
            table = hvd.ShardedEmbedding(4, 2, name="users")
            loss = tf.reduce_sum(table([1])) + extra(table)
            hvd.DistributedOptimizer(rule(), **options).minimize(loss)

    for cause, arguments in {
        "with op=Adasum": dict(op=hvd.Adasum),
        "with sync_every=2": dict(sync_every=2),
        "Normalizing cannot update": dict(rule=lambda: Normalizing(0.1)),
        "is dense": dict(extra=lambda table: tf.nn.l2_loss(table.variable)),
    }.items():
        with pytest.raises(ValueError, match=cause) as error:
            step(**arguments)
        assert "ShardedEmbedding 'users'" in str(error.value)
    with pytest.raises(ValueError, match="rows of 'users' must be a positive integer, not 2.5"):
        hvd.ShardedEmbedding(2.5, 2, name="users")
    with pytest.raises(ValueError, match=r"shape \[4, 2\], but its initial value has \(3, 2\)"):
        hvd.ShardedEmbedding(4, 2, np.zeros((3, 2)))
    with pytest.raises(TypeError, match="must be integers, not float32"):
        hvd.ShardedEmbedding(4, 2)([0.5])
    with session() as s, pytest.raises(ValueError, match="whole_tables"):
        hvd.ShardedEmbedding(4, 2)([0])
        hvd.strip_collectives(s.graph.as_graph_def())


@on(2)
@pytest.mark.parametrize("is_allreduced", [False, True])
def test_a_gradient_that_has_not_gone_to_its_owners(is_allreduced):
    with session() as s:
        table = hvd.ShardedEmbedding(4, 2, name="users")
        (grad,) = tf.gradients(table([1, 3]), table.variable)
        grad = hvd.allreduce(grad) if is_allreduced else grad
        step = hvd.DistributedOptimizer(RULES["sgd"]()).apply_gradients([(grad, table.variable)])
        s.run(v1.global_variables_initializer())
        with pytest.raises(tf.errors.InvalidArgumentError, match="'users' got a gradient whose"):
            s.run(step)


@on(2)
def test_join_is_refused_by_name():
    table = hvd.ShardedEmbedding(4, 2, name="users")
    if hvd.rank() == 0:
        with pytest.raises(tf.errors.OpError, match="ShardedEmbedding 'users'.*1 has called join"):
            table([0])
    hvd.join()


@on(2)
@pytest.mark.legs("latest")
@pytest.mark.skipif(tf.__version__ < "2.15", reason="collectives in XLA need 2.15")
def test_xla_is_refused_by_name():
    table = hvd.ShardedEmbedding(4, 2, name="users")
    with pytest.raises(ValueError, match="XLA cannot compile a lookup in ShardedEmbedding 'users'"):
        tf.function(lambda: table([0]), jit_compile=True)()
