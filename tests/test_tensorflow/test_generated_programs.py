"""Seeded v1 training programs, each compared with one process on the whole batch.

SEEDS=0:200 in the environment runs that range in place of the usual few.
"""

import collections
import functools
import os
import random

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:4").split(":")))
ROWS, EVENTS = 6, 16
SHAPES = {"kernel": (3, 2), "bias": (2,), "gain": (), "table": (9, 2), "unused": (2,)}
OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.05, 0.9),
    "adam": lambda: v1.train.AdamOptimizer(0.02, epsilon=1e-2),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
}
CLIP = 0.5

Optimizer = collections.namedtuple("Optimizer", "kind scaler options")
Loss = collections.namedtuple("Loss", "optimizer uses is_clipped")


class Program:
    """What to build and run. Every rank draws the same."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.seed = draw.getrandbits(31)
        self.optimizers = [self._optimizer(draw) for _ in range(draw.randint(1, 2))]
        self.losses = [
            Loss(
                draw.randrange(len(self.optimizers)),
                draw.sample(["kernel", "bias", "gain", "table"], draw.randint(1, 4)),
                draw.random() < 0.3,
            )
            for _ in range(draw.randint(1, 3))
        ]
        # TensorFlow's loss scaler cannot update reference variables.
        self.is_resource = draw.random() < 0.5 or any(each.scaler for each in self.optimizers)
        self.events = []
        for _ in range(EVENTS):
            index = draw.randrange(len(self.losses))
            spec = self.optimizer_of(self.losses[index])
            kinds = ["train"] * 12 + ["resume"] + ["overflow"] * 2 * bool(spec.scaler)
            # TensorFlow's sparse Adam decays its moments even in a run that fails.
            kinds += ["fail"] * 2 * (spec.kind != "adam" or spec.options["sparse_as_dense"])
            self.events.append((draw.choice(kinds), index))

    def _optimizer(self, draw):
        passes = draw.choice([1, 2, 2, 3])
        options = dict(
            backward_passes_per_step=passes,
            average_aggregated_gradients=draw.random() < 0.5,
            sparse_as_dense=passes > 1 or draw.random() < 0.5,
            op=draw.choice([hvd.Average, hvd.Average, hvd.Sum]),
            groups=draw.choice([None, None, 1, 2]),
        )
        if options["sparse_as_dense"] and options["op"] == hvd.Average:
            options["gradient_predivide_factor"] = draw.choice([1, 4])
        scaler = draw.choice([None, None, "inside", "outside"])
        return Optimizer(draw.choice(sorted(OPTIMIZERS)), scaler, options)

    def optimizer_of(self, loss):
        return self.optimizers[loss.optimizer]

    def batch(self, event):
        """An overflow is in one row, and so on one rank."""
        numbers = np.random.RandomState(self.seed + event)
        factors = np.ones(ROWS)
        if self.events[event][0] == "overflow":
            factors[numbers.randint(ROWS)] = np.inf
        return numbers.normal(size=(ROWS, 3)), numbers.randint(9, size=ROWS), factors

    def __repr__(self):
        return repr(vars(self))


class Model:
    """The variables, inputs and losses, in the default graph."""

    def __init__(self, program, offset=0):
        numbers = np.random.RandomState(program.seed)
        values = {n: np.float32(numbers.normal(0, 0.5, s) + offset) for n, s in SHAPES.items()}
        self.weights = {
            name: v1.get_variable(name, initializer=values[name], use_resource=program.is_resource)
            for name in SHAPES
        }
        self.inputs = [v1.placeholder(dtype) for dtype in (tf.float32, tf.int32, tf.float32)]
        self.fails = v1.placeholder_with_default(False, [])
        self.losses = [self._loss(loss.uses) for loss in program.losses]

    def _loss(self, uses):
        x, ids, factors = self.inputs
        with tf.control_dependencies([tf.Assert(~self.fails, ["a failed step"])]):
            x = tf.reshape(x, [-1, 3])
        terms = {
            "kernel": lambda w: tf.matmul(x, w),
            "bias": lambda w: w + x[:, :2],
            "gain": lambda w: w * x[:, 1:],
            "table": lambda w: tf.gather(w, tf.reshape(ids, [-1])) * x[:, :1],
        }
        outputs = sum(terms[name](self.weights[name]) for name in uses)
        return tf.reduce_mean(tf.sin(outputs) * tf.reshape(factors, [-1, 1]))


def clipped(pairs, loss):
    grads, variables = zip(*[pair for pair in pairs if pair[0] is not None])
    if loss.is_clipped:
        grads = tf.clip_by_global_norm(list(map(tf.convert_to_tensor, grads)), CLIP)[0]
    return list(zip(grads, variables))


def distributed(spec, name):
    def scaled(optimizer, place):
        if spec.scaler != place:
            return optimizer
        scale = v1.train.experimental.DynamicLossScale(8, increment_period=2)
        return v1.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale)

    inner = scaled(OPTIMIZERS[spec.kind](), "inside")
    return scaled(hvd.DistributedOptimizer(inner, name=name, **spec.options), "outside")


class Distributed:
    """The program as a user would write it."""

    def __init__(self, program, name, checkpoint):
        self._program, self._name, self._checkpoint = program, name, checkpoint
        self._start(restores=False)

    def _start(self, restores):
        program = self._program
        with tf.Graph().as_default():
            self.model = Model(program, offset=hvd.rank())
            optimizers = [distributed(spec, self._name) for spec in program.optimizers]
            computed = [
                optimizers[loss.optimizer].compute_gradients(value)
                for loss, value in zip(program.losses, self.model.losses)
            ]
            self._steps = [
                optimizers[loss.optimizer].apply_gradients(clipped(pairs, loss))
                for loss, pairs in zip(program.losses, computed)
            ]
            self._saver = v1.train.Saver()
            self.session = v1.Session(config=hvd.session_config())
            self.session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            if restores and hvd.rank() == 0:
                self._saver.restore(self.session, self._checkpoint)
            self.session.run(hvd.broadcast_global_variables(0))

    def play(self, event):
        kind, index = self._program.events[event]
        mine = [array[hvd.rank() :: hvd.size()] for array in self._program.batch(event)]
        feed = dict(zip(self.model.inputs, mine))
        if kind == "resume":
            if hvd.rank() == 0:
                with self.session.graph.as_default():
                    self._saver.save(self.session, self._checkpoint, write_meta_graph=False)
            self.session.close()
            self._start(restores=True)
        elif kind == "fail":
            with pytest.raises(tf.errors.InvalidArgumentError, match="a failed step"):
                self.session.run(self._steps[index], {**feed, self.model.fails: True})
        else:
            self.session.run(self._steps[index], feed)


class OneProcess:
    """Plain optimizers, on the whole batch. NumPy sums the passes and skips the overflows."""

    def __init__(self, program):
        self._program, self._passes = program, collections.defaultdict(list)
        with tf.Graph().as_default():
            self.model = Model(program)
            optimizers = [OPTIMIZERS[spec.kind]() for spec in program.optimizers]
            self._parts = [
                self._build(loss, value, optimizers[loss.optimizer])
                for loss, value in zip(program.losses, self.model.losses)
            ]
            self.session = v1.Session(config=hvd.session_config())
            self.session.run(v1.global_variables_initializer())

    def _build(self, loss, value, optimizer):
        weights = [self.model.weights[name] for name in loss.uses]
        fed = [v1.placeholder(tf.float32, weight.shape) for weight in weights]
        applied = list(fed)
        # Momentum moves only the rows that a sparse gradient names.
        if "table" in loss.uses and not self._program.optimizer_of(loss).options["sparse_as_dense"]:
            i, rows = loss.uses.index("table"), tf.unique(tf.reshape(self.model.inputs[1], [-1]))[0]
            applied[i] = tf.IndexedSlices(tf.gather(fed[i], rows), rows, tf.shape(fed[i]))
        step = optimizer.apply_gradients(clipped(zip(applied, weights), loss))
        return list(map(tf.convert_to_tensor, tf.gradients(value, weights))), fed, step

    def play(self, event):
        kind, index = self._program.events[event]
        if kind == "resume":
            self._passes.clear()  # checkpoints hold no unfinished step
        if kind in ("resume", "fail"):
            return
        options = self._program.optimizer_of(self._program.losses[index]).options
        count, (grads, fed, step) = options["backward_passes_per_step"], self._parts[index]
        feed = dict(zip(self.model.inputs, self._program.batch(event)))
        self._passes[index].append(self.session.run(grads, feed))
        if len(self._passes[index]) < count:
            return
        factor = hvd.size() if options["op"] == hvd.Sum else 1
        factor /= count if options["average_aggregated_gradients"] else 1
        with np.errstate(invalid="ignore"):
            totals = [sum(passes) * factor for passes in zip(*self._passes.pop(index))]
        if all(np.isfinite(total).all() for total in totals):
            self.session.run(step, {**feed, **dict(zip(fed, totals))})


@on(2)
@pytest.mark.legs("tf1.15", "latest")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program(seed, tmp_path):
    """One or two graphs take turns. After every event, all weights must be right."""
    draw = random.Random(seed)
    programs = [Program(f"{seed} {i}") for i in range(draw.choice([1, 1, 2]))]
    is_named = draw.random() < 0.5
    with control_flow(draw.choice([1, 2])):
        ours = [
            Distributed(program, f"model{i}" if is_named else None, str(tmp_path / str(i)))
            for i, program in enumerate(programs)
        ]
        theirs = list(map(OneProcess, programs))
        for event in range(EVENTS):
            for program, *runs in zip(programs, ours, theirs):
                for run in runs:
                    run.play(event)
                actual, expected = (run.session.run(run.model.weights) for run in runs)
                check = functools.partial(assert_allclose, atol=1e-4, equal_nan=False)
                for name in SHAPES:
                    check(actual[name], expected[name], err_msg=f"{name} after {event}: {program}")
    for run in ours + theirs:
        run.session.close()
