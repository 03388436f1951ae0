"""alltoall, reducescatter, Adasum, barrier, join and the object functions."""

import pickle
import random
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import session, to_array, to_tensor, v1
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

SEVERAL = (2, 3, "2+1")


def everyones(seed, shape, dtype="float32"):
    return [reference.values(seed, rank, shape, dtype) for rank in range(hvd.size())]


def gradient(function, value, weights):
    """Of sum(function(value) * weights)."""
    value = tf.constant(value)
    with tf.GradientTape() as tape:
        tape.watch(value)
        loss = tf.reduce_sum(function(value) * weights)
    return tape.gradient(loss, value)


@on(*EVERYWHERE)
def test_alltoall_with_random_splits():
    draw, n, me = random.Random(0), hvd.size(), hvd.rank()
    for seed, dtype in enumerate(reference.DTYPES * 2):
        most = draw.choice([0, 3, 40_000])
        splits = [[draw.randint(0, most) for _ in range(n)] for _ in range(n)]
        tail, spare = draw.choice([(), (3,), (2, 0)]), draw.randint(0, 2)
        inputs = [
            reference.values(seed, r, (sum(splits[r]) + spare, *tail), dtype) for r in range(n)
        ]
        rows, counts = hvd.alltoall(to_tensor(inputs[me]), splits[me])
        blocks = [np.split(x, np.cumsum(s))[me] for x, s in zip(inputs, splits)]
        reference.assert_matches(to_array(rows), np.concatenate(blocks))
        assert counts.numpy().tolist() == [s[me] for s in splits]


@on(*SEVERAL)
def test_alltoall_without_splits_in_a_graph():
    inputs = everyones(0, (2 * hvd.size(), 3))
    with session() as s:
        rows = hvd.alltoall(tf.constant(inputs[hvd.rank()]))
        assert rows.shape.as_list() == [None, 3]
        assert_array_equal(
            s.run(rows), np.vstack([np.split(x, hvd.size())[hvd.rank()] for x in inputs])
        )


@on(2)
@pytest.mark.parametrize(
    "splits, message",
    [
        (None, "3 rows do not divide among 2"),
        ([1], "1 entries, for 2"),
        ([], "has shape"),
        ([[1, 1]], "has shape"),
        ([2, 2], "adds up to 4"),
        ([-1, 2], "holds -1"),
    ],
)
def test_bad_splits(splits, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        hvd.alltoall([1.0, 2, 3], splits)


@on(*EVERYWHERE)
def test_reducescatter():
    draw = random.Random(1)
    for seed, dtype in enumerate(reference.DTYPES[1:] * 2):
        op = draw.choice([hvd.Sum, hvd.Average])
        shapes = [(draw.choice([0, 1, 7, 90_001]), *draw.choice([(), (3,)])) for _ in range(2)]
        inputs = [everyones(seed, shape, dtype) for shape in shapes]
        outputs = hvd.grouped_reducescatter([to_tensor(x[hvd.rank()]) for x in inputs], op=op)
        for output, arrays in zip(outputs, inputs):
            expected = np.array_split(reference.reduced(arrays, op), hvd.size())[hvd.rank()]
            reference.assert_matches(to_array(output), expected, op == hvd.Average)


@on(*SEVERAL)
def test_reducescatter_scaled_and_compressed():
    inputs = everyones(2, (300_001,))
    options = dict(
        op=hvd.Sum, prescale_factor=0.5, postscale_factor=3, compression=hvd.Compression.fp16
    )
    output = hvd.reducescatter(inputs[hvd.rank()], **options)
    assert_array_equal(output, np.array_split(sum(inputs) * 1.5, hvd.size())[hvd.rank()])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Sum or Average, not Min"):
        hvd.reducescatter([1.0], op=hvd.Min)
    with pytest.raises(tf.errors.InvalidArgumentError, match="scalar"):
        hvd.reducescatter(1.0)


@on(*SEVERAL)
def test_gradients_have_horovods_factors():
    n, me = hvd.size(), hvd.rank()
    grad = gradient(lambda x: hvd.alltoall(x, [2] * n, name="a")[0], np.ones(2 * n + 1), me + 1.0)
    assert_array_equal(grad, [*np.repeat(np.arange(n) + 1, 2), 0])
    owners = np.concatenate([[r + 1] * len(x) for r, x in enumerate(np.array_split(range(7), n))])
    for op, factor in [(hvd.Sum, n), (hvd.Average, 1)]:
        scatter = lambda x, op=op: hvd.reducescatter(x, op=op, prescale_factor=2)  # noqa: E731
        assert_array_equal(gradient(scatter, np.ones(7), me + 1.0), owners * 2 * factor)


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    "dtype, tolerance", [("float16", 1e-2), ("float32", 1e-6), ("float64", 1e-12)]
)
def test_adasum(dtype, tolerance):
    inputs = [everyones(3, shape, dtype) for shape in [(), (0,), (5, 3), (200_001,)]]
    inputs.append([np.zeros(4, dtype)] * hvd.size())
    mine = [arrays[hvd.rank()] for arrays in inputs]
    for output, arrays in zip(hvd.grouped_allreduce(mine, op=hvd.Adasum), inputs):
        assert_allclose(output, reference.adasum(arrays), atol=tolerance, rtol=tolerance)
    with pytest.raises(TypeError, match="Adasum does not apply to int32"):
        hvd.allreduce(1, op=hvd.Adasum)


@on(2, "2+1")
@pytest.mark.parametrize("resource", [False, True])
def test_the_adasum_optimizer_combines_weight_changes(resource):
    slopes = [np.array([1.0 + r, 2, -r]) for r in range(hvd.size())]
    with session() as s:
        weight = v1.get_variable("w", initializer=np.ones(3), use_resource=resource)
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.1, 0.5), op=hvd.Adasum)
        step = optimizer.minimize(tf.reduce_sum(weight * slopes[hvd.rank()]))
        s.run(v1.global_variables_initializer())
        s.run(step), s.run(step)
        assert_allclose(s.run(weight), 1 - 0.1 * 2.5 * reference.adasum(slopes), atol=1e-7)


@on(*SEVERAL)
def test_barrier(tmp_path):
    time.sleep(0.1 * hvd.rank())
    (tmp_path / str(hvd.rank())).touch()
    with session() as s:
        s.run(hvd.barrier())
    assert len(list(tmp_path.iterdir())) == hvd.size()
    hvd.barrier()


@on(*EVERYWHERE, "1+1+2")
def test_joined_ranks_bring_nothing():
    n, me = hvd.size(), hvd.rank()
    for order in (list(range(n)), list(range(n))[::-1]):  # in which the ranks join
        for step in range(order.index(me) + 1):
            present = sorted(order[step:])
            for count in (3, 200_000):
                inputs = [np.full(count, r + 2, np.float32) for r in present]
                mine = inputs[present.index(me)]
                assert_array_equal(hvd.allreduce(mine, op=hvd.Min), min(present) + 2)
                assert_array_equal(hvd.allreduce(-mine, op=hvd.Max), -min(present) - 2)
                product = hvd.allreduce(mine, op=hvd.Product, prescale_factor=2)
                assert_array_equal(product, np.prod(np.multiply(inputs, 2), 0))
                assert_allclose(hvd.allreduce(mine), sum(inputs) / n, rtol=1e-6)
                assert_allclose(
                    hvd.allreduce(mine, op=hvd.Adasum)[0],
                    reference.adasum(
                        [x * (r in present) for r, x in enumerate(np.arange(2.0, n + 2)[:, None])]
                    )[0],
                    rtol=1e-6,
                )
                assert_array_equal(hvd.allgather(mine), np.concatenate(inputs))
        time.sleep(0.1 * (me == order[-1]))
        assert hvd.join().numpy() == order[-1]
    assert hvd.allreduce(1, op=hvd.Sum).numpy() == n


@on(3, "2+1")
def test_what_needs_every_rank_fails_during_a_join():
    if hvd.rank() > 0:
        for call in (lambda x: hvd.broadcast(x, 1), hvd.alltoall, hvd.reducescatter):
            with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 has called join"):
                call(np.ones(3))
        with pytest.raises(
            tf.errors.FailedPreconditionError, match=r"rank 1 has shape \[1\] but rank 2"
        ):
            hvd.allreduce(np.ones(hvd.rank()))
    hvd.join()


@on(2, "1+1")
def test_uneven_data_with_an_embedding():
    def rows(rank, step):
        return [step, step, rank]

    with session() as s:
        table = v1.get_variable("table", initializer=np.zeros((6, 2)))
        bias = v1.get_variable("bias", initializer=np.zeros(2))
        ids = v1.placeholder(tf.int32, [None])
        loss = tf.reduce_sum(tf.nn.embedding_lookup(table, ids) + bias)
        step = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1)).minimize(loss)
        join = hvd.join()
        s.run(v1.global_variables_initializer())
        batches = [2, 5]
        for i in range(batches[hvd.rank()]):
            s.run(step, {ids: rows(hvd.rank(), i)})
        assert s.run(join) == 1
        seen = [
            row
            for r in range(2)
            for i in range(min(batches[r], batches[hvd.rank()]))
            for row in rows(r, i)
        ]
        assert_allclose(s.run(table)[:, 0], -np.bincount(seen, minlength=6) / 2)
        assert_allclose(s.run(bias), -len(seen) / 2)


@on(2)
def test_join_in_a_function_comes_after_its_collectives():
    @tf.function
    def last_step(x):
        return hvd.allreduce(tf.reduce_sum(tf.ones([1000, 1000])) * x, op=hvd.Sum), hvd.join()

    assert last_step(tf.constant(1.0))[0].numpy() == 2e6


@on(1, *SEVERAL)
def test_objects():
    root = hvd.size() - 1
    mine = {"f": lambda x: x + root, "big": np.arange(300_000)} if hvd.rank() == root else None
    with session() as s:
        s.graph.finalize()
        got = hvd.broadcast_object(mine, root, session=s)
    assert got["f"](1) == 1 + root and got["big"][-1] == 299_999
    assert (got is mine) == (hvd.rank() == root)
    assert hvd.broadcast_object_fn(0)(hvd.rank()) == 0
    assert hvd.allgather_object("é" * hvd.rank()) == ["é" * r for r in range(hvd.size())]


@on(2)
def test_objects_that_go_wrong_fail_on_every_rank():
    with pytest.raises(pickle.PicklingError, match="rank 1 cannot pickle it"):
        hvd.allgather_object(threading.Lock() if hvd.rank() else 0)
    with pytest.raises(
        hvd.HorovodInternalError, match="'root_rank 0' but rank 1 has 'root_rank 1'"
    ):
        hvd.broadcast_object(0, hvd.rank())


@on(2, "2+1")
def test_broadcast_in_place():
    twins = [tf.Variable([float(hvd.rank())], name="same"), tf.Variable(hvd.rank(), name="same")]
    assert [x.numpy().tolist() for x in hvd.broadcast_(twins, 1)] == [[1], 1]
    assert [x.numpy().tolist() for x in twins] == [[1], 1]
    with session() as s:
        old = v1.Variable(hvd.rank(), use_resource=False)
        s.run(old.initializer)
        assert s.run(hvd.broadcast_([old], 1)) == [1] and s.run(old) == 1
