"""Ranks that run out of data before the others."""

import time

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import session, v1
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd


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
        seen = [row for r in range(2) for i in range(batches[r]) for row in rows(r, i)]
        assert_allclose(s.run(table)[:, 0], -np.bincount(seen, minlength=6) / 2)
        assert_allclose(s.run(bias), -len(seen) / 2)


@on(2)
def test_join_in_a_function_comes_after_its_collectives():
    @tf.function
    def last_step(x):
        return hvd.allreduce(tf.reduce_sum(tf.ones([1000, 1000])) * x, op=hvd.Sum), hvd.join()

    assert last_step(tf.constant(1.0))[0].numpy() == 2e6


@on(2)
def test_catching_up_in_an_imported_graph():
    with tf.Graph().as_default():
        shared, own = (v1.get_variable(x, initializer=0.0) for x in ("shared", "own"))
        inner = v1.train.MomentumOptimizer(1.0, 0.0)
        optimizer = hvd.DistributedOptimizer(inner, op=hvd.Sum, scale_local_gradients=False)
        optimizer.register_local_var(own)
        optimizer.minimize(-shared - own, v1.train.get_or_create_global_step(), name="train")
        exported = v1.train.export_meta_graph()
    with session() as s:
        v1.train.import_meta_graph(exported)
        s.run(v1.global_variables_initializer())
        for _ in range(1 + 2 * hvd.rank()):
            s.run("train")
        s.run(hvd.join())
        assert s.run(v1.global_variables())[:3] == [4, 1 + 2 * hvd.rank(), 3]
