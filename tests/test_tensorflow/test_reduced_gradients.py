"""What a v1 optimizer does with the gradients that reach it."""

import threading

import numpy as np
import tensorflow as tf
from harness.graphs import control_flow, session, v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd
from hvd_tf._tensorflow import compat

IDS = [[0, 0, 0, 1], [0, 0, 2, 2]]


def descent():
    return hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))


def lookup_loss(ids):
    table = v1.Variable(np.ones((3, 2), "f"))
    return table, tf.reduce_mean(tf.gather(table, ids) ** 2)


@on(2)
def test_the_norm_of_a_gradient_with_repeated_rows_is_that_of_one_process():
    with session() as s:
        (shared, own), (alone, whole) = lookup_loss(IDS[hvd.rank()]), lookup_loss(IDS)
        grads = [descent().compute_gradients(own, [shared])[0][0], tf.gradients(whole, alone)[0]]
        s.run(v1.global_variables_initializer())
        assert_allclose(*s.run([tf.linalg.global_norm([grad]) for grad in grads]), 1e-6)


@on(2)
def test_minimize_merges_repeated_rows_only_for_a_rule_that_sums_them():
    class Squaring(v1.train.GradientDescentOptimizer):
        def _resource_apply_sparse_duplicate_indices(self, grad, handle, indices):
            return handle.scatter_sub(tf.IndexedSlices(grad**2, indices))

    for kind, rows in [(v1.train.AdagradOptimizer, 4), (Squaring, 8)]:
        with session() as s, v1.variable_scope("", use_resource=True):
            (shared, own), (alone, whole) = lookup_loss(IDS[hvd.rank()]), lookup_loss(sum(IDS, []))
            steps = [hvd.DistributedOptimizer(kind(0.1)).minimize(own), kind(0.1).minimize(whole)]
            (gather,) = [op for op in s.graph.get_operations() if op.type == "HvdTfAllgather"]
            s.run(v1.global_variables_initializer())
            assert len(s.run([steps, gather.outputs[0]])[1]) == rows
            assert_allclose(*s.run([shared, alone]), 1e-6)


@on(1)
def test_our_cond_leaves_the_kind_of_control_flow_alone():
    with control_flow(2), session() as s:
        weight, kinds = v1.Variable(0.0, use_resource=False), []

        def in_another_thread():
            with tf.Graph().as_default():
                kinds.append(v1.control_flow_v2_enabled())

        def step():
            thread = threading.Thread(target=in_another_thread)
            thread.start(), thread.join()
            return weight.assign_add(1.0)

        is_taken = v1.placeholder(tf.bool, [])
        result = compat.cond(is_taken, step, lambda: tf.constant(-1.0))
        s.run(weight.initializer)
        assert [s.run(result, {is_taken: x}) for x in (True, False, True)] == [1, -1, 2]
        assert kinds == [True]
