"""Send and receive in graphs, functions and loops, and their gradients against one process."""

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import control_flow, session, to_array, to_tensor, v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd

BATCHES = [np.random.RandomState(rows).normal(size=(rows, 3)) for rows in (4, 2, 5)]


def neighbours():
    return (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()


class Stage:
    def __init__(self, seed):
        draw = np.random.RandomState(seed).normal
        self.weights = self.kernel, self.bias = [tf.Variable(draw(size=n)) for n in ((3, 3), 3)]

    def __call__(self, x):
        return tf.tanh(tf.matmul(x, self.kernel) + self.bias)

    def loss(self, x):
        """This rank's part of `whole_loss`."""
        if hvd.rank() == 0:
            with tf.name_scope("only_on_the_sender"):
                return hvd.send(self(x), 1, "hidden")
        return tf.reduce_sum(self(hvd.recv([None, 3], tf.float64, 0, "hidden", anchor=self.bias)))


def whole_loss(stages, x):
    return tf.reduce_sum(stages[1](stages[0](x)))


@on(1, 2, "2+1")
def test_every_dtype_goes_round_a_ring():
    left, right = neighbours()
    cases = [(dtype, [2, 3]) for dtype in reference.DTYPES]
    cases += [("float32", shape) for shape in ([], [0, 2], [300_000])]
    with session(inter_op_parallelism_threads=1) as s:
        mine = [to_tensor(reference.values(0, hvd.rank(), shape, t)) for t, shape in cases]
        sent = [hvd.send(x, right) for x in mine]
        sent.append(hvd.send(["", "é" * hvd.rank()], right, "text"))
        text = hvd.recv([None], tf.string, left, "text")
        received = [hvd.recv(x.shape, x.dtype, left) for x in mine]
        assert [x.shape for x in received] == [x.shape for x in mine]
        _, text, received = s.run([sent, text, received])
    assert list(text) == [b"", "é".encode() * left]
    for value, (dtype, shape) in zip(received, cases):
        reference.assert_matches(to_array(value), reference.values(0, left, shape, dtype))


@on(2)
def test_a_pipeline_in_a_graph_trains_to_the_weights_of_one_process():
    with session() as s:
        alone, mine, x = (
            [Stage(0), Stage(1)],
            Stage(hvd.rank()),
            v1.placeholder(tf.float64, [None, 3]),
        )
        steps = [
            v1.train.AdamOptimizer(0.1).minimize(y) for y in (whole_loss(alone, x), mine.loss(x))
        ]
        s.run(v1.global_variables_initializer())
        for batch in BATCHES:
            s.run(steps, {x: batch})
        for a, b in zip(*s.run([mine.weights, alone[hvd.rank()].weights])):
            assert_allclose(a, b)


@on(2)
@pytest.mark.parametrize("how", ["eager", "function", "one of each", "tape around a function"])
def test_a_pipeline_with_a_tape_trains_to_the_weights_of_one_process(how):
    def step(loss_of, weights, x):
        with tf.GradientTape() as tape:
            loss = loss_of(x) + loss_of(2 * x)  # two messages of one name
        for weight, grad in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * grad)

    alone, mine = [Stage(0), Stage(1)], Stage(hvd.rank())
    is_inner = how == "tape around a function" or (how == "one of each" and hvd.rank() == 0)
    my_loss = tf.function(mine.loss) if is_inner else mine.loss
    my_step = (tf.function if how == "function" else lambda f: f)(
        lambda x: step(my_loss, mine.weights, x)
    )
    for batch in map(tf.constant, BATCHES[:2]):
        step(lambda x: whole_loss(alone, x), alone[0].weights + alone[1].weights, batch)
        my_step(batch)
    for a, b in zip(mine.weights, alone[hvd.rank()].weights):
        assert_allclose(a.numpy(), b.numpy())


@on(2)
@pytest.mark.parametrize("version", [1, 2])
def test_gradients_through_a_loop(version):
    def summed(loss_of):
        def body(i, total):
            return i + 1, total + loss_of(BATCHES[0] * tf.cast(i, tf.float64))

        return tf.while_loop(lambda i, _: i < 6, body, [1, tf.constant(0, tf.float64)])[1]

    with control_flow(version), session() as s:
        alone, mine = [Stage(0), Stage(1)], Stage(hvd.rank())
        expected = tf.gradients(summed(lambda x: whole_loss(alone, x)), alone[hvd.rank()].weights)
        actual = tf.gradients(summed(mine.loss), mine.weights)
        s.run(v1.global_variables_initializer())
        for a, b in zip(*s.run([actual, expected])):
            assert_allclose(a, b)


@on(2)
def test_gradients_of_a_round_trip():
    with session() as s:
        stages, x = [Stage(0), Stage(1)], tf.constant(BATCHES[0])
        mine = stages[hvd.rank()]
        expected = tf.gradients(tf.square(stages[1](stages[0](x))), mine.weights)
        if hvd.rank() == 0:
            loss = tf.square(hvd.recv(tf.shape(x), x.dtype, 1, anchor=hvd.send(mine(x), 1)))
        else:
            loss = hvd.send(mine(hvd.recv([tf.shape(x)[0], 3], x.dtype, 0, anchor=mine.bias)), 0)
        s.run(v1.global_variables_initializer())
        for a, b in zip(*s.run([tf.gradients(loss, mine.weights), expected])):
            assert_allclose(a, b)


@on(2)
@pytest.mark.parametrize("impatient", [0, 1])
def test_a_timeout_leaves_nothing_behind(impatient):
    with session() as s:
        x = v1.placeholder(tf.int32, [])
        message, barrier = (
            hvd.recv([], tf.int32, 0) if hvd.rank() else hvd.send(x, 1),
            hvd.barrier(),
        )
        if hvd.rank() == impatient:
            with pytest.raises(tf.errors.DeadlineExceededError):
                s.run(message, {x: 1}, v1.RunOptions(timeout_in_ms=50))
        s.run(barrier)
        assert s.run(message, {x: 2}) == 2 * hvd.rank()


@on(2)
def test_errors():
    both = r"rank 0 sends float32 of shape \[2, 3\] but rank 1 expects float32 of shape \[\*, 4\]"
    with pytest.raises(tf.errors.FailedPreconditionError, match=both):
        hvd.recv([None, 4], tf.float32, 0) if hvd.rank() else hvd.send(tf.ones([2, 3]), 1)
    for call, error, words in [
        (lambda: hvd.send(1.0, 2), tf.errors.InvalidArgumentError, "the ranks are 0 to 1"),
        (lambda: hvd.recv([1, -1], tf.int32, 0), tf.errors.InvalidArgumentError, "every size"),
        (lambda: hvd.recv([1, None], tf.int32, 0), ValueError, "every size"),
        (lambda: hvd.recv([], tf.int32, -1), ValueError, "source_rank is -1"),
        (lambda: hvd.recv([], tf.variant, 0), TypeError, "cannot be sent"),
        (lambda: hvd.recv([], tf.float32, 0, anchor=1), TypeError, "anchor must be floating"),
        (lambda: hvd.allreduce(1.0, op=hvd.BitwiseAnd), TypeError, "integers and bool"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert hvd.allreduce([3, 6][hvd.rank()], op=hvd.BitwiseOr).numpy() == 7
    with tf.Graph().as_default() as graph, pytest.raises(ValueError, match="without rank 1"):
        hvd.send(1.0, 1)
        hvd.strip_collectives(graph.as_graph_def())
