"""Times ``sess.run`` under mpirun. Usage: graph_steps.py MODULE CASE..."""

import importlib
import os
import sys
import time
from typing import Any, Callable, Dict, List, Tuple
from unittest import mock

import cases
import numpy as np
import tensorflow.compat.v1 as tf
from cases import MIB, pattern
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
# What a step runs, and a check that takes the session.
Work = Tuple[Any, Callable[[Any], Any]]


class Alone:
    """One local pass in place of each collective."""

    @staticmethod
    def allreduce(value: Any) -> Any:
        return value * 1.0


class Case:
    def __init__(self, hvd: Any, name: str) -> None:
        self.hvd, self.name = hvd, name
        self.feeds: Dict[Any, np.ndarray] = {}
        self.initializers: List[Any] = []

    def variable(self, value: np.ndarray, is_resource: bool = False) -> Any:
        """Fed, since a constant would stay in the graph."""
        start = tf.placeholder(value.dtype, value.shape)
        variable = tf.Variable(start, trainable=False, use_resource=is_resource)
        self.feeds[start] = value
        self.initializers.append(variable.initializer)
        return variable

    def allreduces(self) -> Work:
        shapes, depth = cases.TABLE[self.name]
        outputs = []
        for index, shape in enumerate(shapes):
            start = tf.placeholder(tf.float32, shape)
            self.feeds[start] = pattern(shape, index) + rank
            variable = tf.raw_ops.VariableV2(shape=shape, dtype=tf.float32)
            self.initializers.append(tf.assign(variable, start).op)
            value = tf.identity(variable)
            for _ in range(depth):
                value = self.hvd.allreduce(value)
            outputs.append(value)
        mean = rank if self.hvd is Alone else (size - 1) / 2
        return outputs, lambda session: all(
            np.array_equal(output, pattern(output.shape, index) + mean)
            for index, output in enumerate(session.run(outputs))
        )

    def other_collective(self) -> Work:
        hvd, kind = self.hvd, self.name.split(",")[0]
        everyones = [pattern((16 * MIB,)) + each for each in range(size)]
        mine, mean = tf.identity(self.variable(everyones[rank], True)), sum(everyones) / size
        if kind == "broadcast":
            output, expected = hvd.broadcast(mine, 0), everyones[0]
        elif kind == "allgather":
            output, expected = hvd.allgather(mine), np.concatenate(everyones)
        elif kind == "reducescatter":
            output, expected = hvd.reducescatter(mine), np.split(mean, size)[rank]
        elif kind == "alltoall":
            output = hvd.alltoall(mine)
            expected = np.concatenate([np.split(each, size)[rank] for each in everyones])
        else:
            output, expected = hvd.allreduce(mine, compression=hvd.Compression.fp16), mean
        return output, lambda session: np.array_equal(session.run(output), expected)

    def sparse_gradient(self) -> Work:
        rows, width, lookups = 10**6, 64, 2**16
        ids = [(np.random.RandomState(r).zipf(1.2, lookups) - 1) % rows for r in range(size)]
        table = tf.Variable(tf.ones([rows, width]), use_resource=False)
        self.initializers.append(table.initializer)
        loss = tf.reduce_sum(tf.gather(table, self.variable(ids[rank])))
        optimizer = self.hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
        # The exchange of `minimize`, which may merge repeated rows, without the update.
        with mock.patch.object(optimizer, "apply_gradients") as apply:
            optimizer.minimize(loss, var_list=[table])
        ((grad, _),) = apply.call_args[0][0]

        def check(session: Any) -> Any:
            indices, values = session.run([grad.indices, grad.values])
            expected = np.bincount(np.concatenate(ids), minlength=rows) / size
            return np.array_equal(np.bincount(indices, values.mean(axis=1), rows), expected)

        return [grad.indices, grad.values], check

    def training(self) -> Work:
        random = np.random.RandomState(0)
        shapes = list(zip(cases.WIDTHS, cases.WIDTHS[1:]))
        kernels = [self.variable((random.randn(*s) / s[0] ** 0.5).astype("f")) for s in shapes]
        biases = [self.variable(np.zeros(shape[1], "f")) for shape in shapes]

        def loss_on(ranks: Any) -> Any:
            x, labels = map(np.concatenate, zip(*map(cases.batch, ranks)))
            for kernel, bias in zip(kernels, biases):
                logits = tf.nn.bias_add(tf.matmul(x, kernel), bias)
                x = tf.nn.relu(logits)
            return tf.losses.sparse_softmax_cross_entropy(labels, logits)

        rate, weights, is_adam = 0.001, kernels + biases, self.name.startswith("Adam")
        optimizer = (tf.train.AdamOptimizer if is_adam else tf.train.GradientDescentOptimizer)(rate)
        if self.hvd is not Alone:
            options = {"sharded": True} if "sharded" in self.name else {}
            optimizer = self.hvd.DistributedOptimizer(optimizer, **options)
        step = optimizer.minimize(loss_on([rank]), var_list=weights)
        self.initializers = [tf.global_variables_initializer(), tf.local_variables_initializer()]
        whole = tf.gradients(loss_on([rank] if self.hvd is Alone else range(size)), weights)

        def check(session: Any) -> Any:
            """A first step, in which Adam moves each weight by about the rate."""
            session.run(self.initializers, self.feeds)
            before, grads = (np.concatenate(session.run(x), axis=None) for x in (weights, whole))
            session.run(step)
            moved = before - np.concatenate(session.run(weights), axis=None)
            expected = rate * grads / (abs(grads) + 1e-8 / 0.001**0.5 if is_adam else 1)
            return np.linalg.norm(moved - expected) < 0.01 * np.linalg.norm(expected)

        return step, check

    def small_variables(self) -> Work:
        weights = [self.variable(pattern((256,), index)) for index in range(1000)]
        loss = tf.add_n([tf.reduce_sum(tf.square(weight)) for weight in weights]) * (rank + 1.0)
        optimizer = tf.train.GradientDescentOptimizer(1e-4)
        if self.hvd is not Alone:
            optimizer = self.hvd.DistributedOptimizer(optimizer)
        step = optimizer.minimize(loss, var_list=weights)
        factor = 1 - 2e-4 * (rank + 1 if self.hvd is Alone else (size + 1) / 2)

        def check(session: Any) -> Any:
            before = np.array(session.run(weights))
            session.run(step)
            return np.allclose(session.run(weights), before * factor, rtol=1e-6)

        return step, check

    def overlapped(self) -> Work:
        """Each layer's backward pass sleeps, as the host does while a GPU computes."""
        seconds = float(os.environ["BACKWARD_SECONDS"]) / len(cases.OVERLAP_SHAPES)

        @tf.custom_gradient
        def slow(value: Any) -> Any:
            def backward(grad: Any) -> Any:
                return tf.reshape(
                    tf.py_func(lambda g: time.sleep(seconds) or g, [grad], tf.float32), []
                )

            return tf.identity(value), backward

        weights = [self.variable(np.zeros(shape, "f")) for shape in cases.OVERLAP_SHAPES]
        loss = tf.constant(0.0)
        for weight in weights:
            loss = slow(loss + weight[0] * (rank + 1))
        optimizer = tf.train.GradientDescentOptimizer(0.001)
        if self.hvd is not Alone:
            optimizer = self.hvd.DistributedOptimizer(optimizer)
        pairs = optimizer.compute_gradients(loss, weights)
        mean = rank + 1 if self.hvd is Alone else (size + 1) / 2
        return optimizer.apply_gradients(pairs), lambda session: all(
            grad[0] == mean == grad.sum() for grad in session.run([grad for grad, _ in pairs])
        )

    def build(self) -> Work:
        if self.name == cases.OVERLAP:
            return self.overlapped()
        if self.name == cases.SMALL_VARIABLES:
            return self.small_variables()
        if self.name in cases.STEPS:
            return self.training()
        if self.name.startswith("sparse"):
            return self.sparse_gradient()
        return self.other_collective() if self.name in cases.OTHERS else self.allreduces()


def config() -> Any:
    threads = int(os.environ.get("SESSION_THREADS", 0))
    result = tf.ConfigProto(intra_op_parallelism_threads=threads)
    result.inter_op_parallelism_threads = threads
    # Grappler would remove ops whose results nobody reads, Horovod's among them.
    result.graph_options.rewrite_options.disable_meta_optimizer = True
    return result


def measure(hvd: Any, name: str) -> None:
    case = Case(hvd, name)
    with tf.name_scope(f"case{sys.argv.index(name)}"):  # Horovod's names must be new
        outputs, check = case.build()
    step = tf.group(outputs)
    with tf.Session(config=config()) as session:
        session.run(case.initializers, case.feeds)
        # TensorFlow runs an op in line only once it has found it cheap, in about a hundred steps.
        for _ in range(200 if name == cases.SMALL_VARIABLES else 0):
            session.run(step)
        cases.take_turns(cases.unsharded(name), lambda: session.run(step), comm)
        cases.require(check(session), name)


def main(module: str, *names: str) -> None:
    hvd: Any = Alone
    if module != "none":
        hvd = importlib.import_module(module)
        hvd.init()
    for name in names:
        with tf.Graph().as_default():
            measure(hvd, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
