"""Ops meet their counterparts, however each rank builds and runs its graph."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import SEVERAL, control_flow, rank_sum, session, v1
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf as hvd


def total(value, name=None, **options):
    return hvd.allreduce(value, op=hvd.Sum, name=name, **options)


def shuffled(items):
    return random.Random(hvd.rank()).sample(list(items), len(items))


def delayed(value, seconds):
    (slow,) = v1.py_func(
        lambda x, wait: time.sleep(float(wait)) or x, [value, seconds], [value.dtype]
    )
    return tf.reshape(slow, value.shape)


@on(*SEVERAL)
def test_a_constant_is_reduced_on_every_run():
    with session() as s:
        fed = v1.placeholder(tf.float32, [])
        result = total(fed if hvd.rank() == 1 else tf.constant(0.0))
        assert [s.run(result, {fed: step}) for step in (1, 2, 3)] == [1, 2, 3]


@on(*SEVERAL)
def test_thirty_names_for_one_tensor():
    with session() as s:
        tensor = tf.constant(float(hvd.rank()))
        results = [total(tensor, f"copy{i}") for i in shuffled(range(30))]
        assert s.run(results) == [rank_sum()] * 30


@on(*SEVERAL)
def test_named_ops_can_be_built_in_any_order():
    with session(inter_op_parallelism_threads=1) as s:
        results = {}
        for scope, i in shuffled([(scope, i) for scope in "ab" for i in range(50)]):
            with tf.name_scope(scope):
                results[scope, i] = total(ord(scope) * 100 + i, f"tensor {i}")
        assert s.run(results) == {(k, i): (ord(k) * 100 + i) * hvd.size() for k, i in results}


@on(2)
def test_name_scopes_can_be_ignored():
    with session() as s, tf.name_scope(f"rank{hvd.rank()}"):
        assert s.run(total(1, "x", ignore_name_scope=True)) == 2


@on(2)
def test_a_repeated_name_is_told_apart():
    with session() as s:
        names = ["x", "x", "x #2", 'odd "\n\0 é %s']
        assert s.run([total(i, name) for i, name in enumerate(names)]) == [0, 2, 4, 6]


@on(*SEVERAL)
@pytest.mark.parametrize("version", [1, 2])
def test_cond(version):
    with control_flow(version), session() as s:
        flag, mine = v1.placeholder(tf.bool, []), tf.constant(hvd.rank())
        result = tf.cond(flag, lambda: total(mine), lambda: total(mine * 10))
        assert [s.run(result, {flag: f}) for f in (True, False)] == [rank_sum(), 10 * rank_sum()]


@on(*SEVERAL)
@pytest.mark.parametrize("version", [1, 2])
def test_nested_loops_with_parallel_iterations(version):
    def loop(count, element):
        def body(i, array):
            return i + 1, array.write(i, element(i))

        start = [0, tf.TensorArray(tf.int32, count)]
        return tf.while_loop(lambda i, _: i < count, body, start, parallel_iterations=8)[1].stack()

    def element(i, j):
        # Each rank reaches the iterations in another order.
        wait = tf.cast((i * 5 + j * 3) * (hvd.rank() + 1) % 7, tf.float32) * 0.004
        return total(delayed(i * 10 + j, wait))

    with control_flow(version), session(inter_op_parallelism_threads=12) as s:
        if hvd.rank() == 0:
            loop(2, lambda i: i)  # shifts the automatic names of the frames
        results = s.run([loop(4, lambda i: loop(3, lambda j: element(i, j))) for _ in range(2)])
    expected = np.add.outer(np.arange(4) * 10, np.arange(3)) * hvd.size()
    assert_array_equal(results, [expected, expected])


@on(2)
@pytest.mark.parametrize("version", [1, 2])
def test_gradients_of_nested_loops_with_parallel_iterations(version):
    def loop_sum(count, element):
        return tf.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, x + element(i)), [0, 0.0])

    @tf.custom_gradient
    def late_gradient(x):  # each rank reaches the outer iterations in another order
        return tf.identity(x), lambda dy: delayed(dy, 0.01 * tf.abs(dy - 5 * hvd.rank()))

    def element(i):
        return late_gradient(total(tf.gather(x, i))) * tf.cast(i + 1, tf.float32)

    with control_flow(version), session(inter_op_parallelism_threads=12) as s:
        x = tf.ones([4])
        y = loop_sum(4, lambda i: loop_sum(1, lambda _: element(i))[1])[1]
        assert_array_equal(s.run(tf.convert_to_tensor(tf.gradients(y, x)[0])), [2, 4, 6, 8])


@on(2)
def test_two_calls_of_a_function_in_a_graph_need_an_order():
    with session(inter_op_parallelism_threads=4) as s:
        function = tf.function(lambda x: total(x))
        first, second = (function(delayed(tf.constant(i), 0.3 * (i == hvd.rank()))) for i in (0, 1))
        with tf.control_dependencies([second]):
            third = function(tf.constant(5))
        assert s.run([second, third]) == [2, 10]
        with pytest.raises(ValueError, match="both run the collective .* in no fixed order"):
            s.run([first, second])


@on(1, *SEVERAL)
def test_functions():
    @tf.function
    def inner(x):
        return total(x)

    @tf.function
    def outer(x):
        steps = tf.constant(0)
        for i in tf.range(3):
            steps += total(i)
        return total(x * 100), inner(x), inner(x * 10), steps

    mine = tf.constant(hvd.rank())
    assert inner(mine).numpy() == rank_sum()
    if hvd.rank() == 0:
        inner.get_concrete_function(tf.constant(1.0))  # an extra trace must not shift any key
    for _ in range(20):
        expected = [100 * rank_sum(), rank_sum(), 10 * rank_sum(), 3 * hvd.size()]
        assert [result.numpy() for result in outer(mine)] == expected


@on(2)
@pytest.mark.skipif(tf.__version__ < "2", reason="1.15 runs stateful ops in program order")
def test_a_function_does_not_chain_its_collectives():
    @tf.function
    def step():
        return {name: total(ord(name), name) for name in ["ab", "ba"][hvd.rank()]}

    assert {name: value.numpy() for name, value in step().items()} == {"a": 194, "b": 196}


@on(*SEVERAL)
def test_eager_calls_from_several_threads():
    def work(thread):
        return [total(thread * 100 + i, f"thread {thread}").numpy() for i in range(30)]

    with ThreadPoolExecutor(4) as pool:
        futures = {thread: pool.submit(work, thread) for thread in shuffled(range(4))}
    for thread, future in futures.items():
        assert future.result() == [(thread * 100 + i) * hvd.size() for i in range(30)]
