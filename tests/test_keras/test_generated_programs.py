"""Whole training programs, drawn from a seed, against one process on the whole batch.

A program trains one model in several phases, each written in another style. To run more of them:

    SEEDS=0:200 scripts/test latest tests/test_keras/test_generated_programs.py
"""

import os
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import (
    FAMILIES,
    IS_1,
    IS_KERAS_3,
    adam,
    assert_same_weights,
    callbacks,
    keras,
    save_on_rank_0,
    sgd,
)
from test_keras.models import environment as environment

ROWS, UPDATES = 12, 2  # of the whole batch; of each phase
FITTING = ("fit", "train_step")


class Phase(NamedTuple):
    style: str
    reducer: str  # who reduces first
    heads: tuple  # those in the loss. The other head's weights are unused
    change: str  # what the script does to the gradients before it applies them
    has_second_optimizer: bool  # for the trunk, with a loss and a tape of its own
    accident: str
    then_resumes: bool


class Program(NamedTuple):
    seed: int
    optimizer: str
    family: str
    op: int
    passes: int
    has_loss_scale: bool
    phases: list


def draw(seed):
    choice = random.Random(seed).choice
    passes, has_loss_scale = choice([1, 1, 2, 3]), choice([False, False, True])
    op = choice([hvd.Average, hvd.Sum])

    def phase():
        style = choice([*FITTING, "eager", "traced", "traced halves"])
        reducer = choice(["optimizer", "tape", "script", "optimizer" if IS_KERAS_3 else "compute"])
        change = choice(["none", "scale", "clip"])
        # Clipping one rank's gradient, or one pass's, is not clipping the whole batch's.
        if change == "clip" and reducer != "compute" and (reducer == "optimizer" or passes > 1):
            change = "scale"
        # Only a graph shows that a changed gradient came from the script's own allreduce.
        is_changed = change != "none" or has_loss_scale or style == "traced halves"
        if (
            reducer == "script"
            and op == hvd.Sum
            and is_changed
            and style not in ("traced", "train_step")
        ):
            reducer = "tape" if change != "clip" or passes == 1 else "optimizer"
        heads, has_second = choice([(0,), (1,), (0, 1)]), choice([False, True])
        accident = choice(["none", "skipped step", "failed step", "probe", "overflow"])
        if accident == "overflow" and not has_loss_scale:
            accident = "probe"
        if accident == "skipped step" and reducer == "compute" and passes > 1:
            accident = "none"  # compute_gradients has counted the pass by then
        if style == "fit":
            reducer, heads, change = "optimizer", (0, 1), "none"
        has_second = has_second and style not in FITTING and accident != "overflow"
        return Phase(
            style, reducer, heads, change, has_second, accident, choice([False, False, True])
        )

    optimizer, family = choice(["sgd", "clipping sgd", "adam"]), choice(FAMILIES)
    return Program(seed, optimizer, family, op, passes, has_loss_scale, [phase() for _ in range(3)])


def network(seed):
    """Two heads on a trunk, with an embedding and a layer that is used twice. Keras names them."""
    inputs, token = keras.Input([4]), keras.Input([], dtype="int32")
    twice = keras.layers.Dense(4, "tanh")
    trunk = twice(twice(inputs + keras.layers.Embedding(5, 4)(token)))
    heads = [keras.layers.Dense(1)(trunk) for _ in range(2)]
    model = keras.Model([inputs, token], keras.layers.Concatenate()(heads))
    values = np.random.RandomState(seed)
    model.set_weights([values.uniform(-1, 1, each.shape) for each in model.get_weights()])
    return model


class Trainer:
    """Runs a program, either as written on all ranks, or plainly on the whole batch."""

    def __init__(self, program, is_shared):
        self.program, self.is_shared = program, is_shared
        self.passes = program.passes if is_shared else 1
        self.share = 1 / hvd.size() if is_shared and program.op == hvd.Sum else 1.0
        self.second = self.wrap(sgd(program.family, learning_rate=0.05))
        self.compile(network(program.seed + hvd.rank() * is_shared), self.optimizer())
        if is_shared:
            self.broadcast()

    def optimizer(self):
        program = self.program
        clipping = {"global_clipnorm": 0.5} if program.optimizer == "clipping sgd" else {}
        plain = (adam if program.optimizer == "adam" else sgd)(program.family, **clipping)
        if not program.has_loss_scale:
            return plain
        return keras.mixed_precision.LossScaleOptimizer(
            plain, initial_scale=8.0, dynamic_growth_steps=2
        )

    def wrap(self, optimizer):
        options = dict(backward_passes_per_step=self.passes, average_aggregated_gradients=True)
        options.update(op=self.program.op, sparse_as_dense=True)
        return hvd.DistributedOptimizer(optimizer, **options) if self.is_shared else optimizer

    def compile(self, model, optimizer):
        self.model = model
        model.compile(self.wrap(optimizer), "mse", loss_weights=[self.share])

    def gradients(self, phase, optimizer, weights, heads, batch):
        reducer = phase.reducer if self.is_shared else "optimizer"
        is_scaled = self.program.has_loss_scale and optimizer is not self.second
        inputs, token, target = batch
        with tf.GradientTape() as tape:
            outputs = self.head_outputs(inputs, token, heads)
            loss = tf.reduce_mean((outputs - tf.gather(target, heads, axis=1)) ** 2) * self.share
            if is_scaled and reducer != "compute":
                loss = optimizer.scale_loss(loss) if IS_KERAS_3 else optimizer.get_scaled_loss(loss)
        if reducer == "compute":
            compute = getattr(optimizer, "compute_gradients", None) or optimizer._compute_gradients
            grads = [grad for grad, _ in compute(loss, weights, tape=tape)]
        else:
            if reducer == "tape":
                tape = hvd_tf.DistributedGradientTape(
                    tape, op=self.program.op, sparse_as_dense=True
                )
            grads = tape.gradient(loss, weights)
        grads = each_of(grads, tf.convert_to_tensor)
        if reducer == "script":
            grads = each_of(grads, lambda grad: hvd_tf.allreduce(grad, op=self.program.op))
        if is_scaled and not IS_KERAS_3 and reducer != "compute":
            grads = optimizer.get_unscaled_gradients(grads)
        if phase.change == "clip":
            return tf.clip_by_global_norm(grads, 0.7)[0]
        return each_of(grads, lambda grad: grad * 0.5) if phase.change == "scale" else grads

    def head_outputs(self, inputs, token, heads):
        embedding, twice, *outputs = (layer for layer in self.model.layers if layer.weights)
        trunk = twice(twice(inputs + embedding(token)))
        return tf.concat([outputs[head](trunk) for head in heads], 1)

    def halves(self, phase):
        """The two halves of a step: one computes all gradients, and the other applies them."""
        weights = self.model.trainable_weights
        jobs = [(self.model.optimizer, weights, phase.heads)]
        jobs += [(self.second, weights[:3], (0,))] * phase.has_second_optimizer

        def compute(batch):
            tf.debugging.assert_non_negative(batch[1])
            return [self.gradients(phase, *job, batch) for job in jobs]

        def apply(all_grads):
            for (optimizer, weights, _), grads in zip(jobs, all_grads):
                optimizer.apply_gradients(list(zip(grads, weights)))

        return compute, apply

    def run_plainly(self, phase, batches):
        compute, apply = self.halves(phase)
        for batch in batches:
            # The passes that make no update count as iterations too.
            self.model.optimizer.iterations.assign_add(self.program.passes - 1)
            apply(compute(batch))

    def run(self, phase, batches):
        parts = [
            tuple(np.array_split(each[hvd.rank() :: hvd.size()], self.passes)[i] for each in batch)
            for batch in batches
            for i in range(self.passes)
        ]
        compute, apply = self.halves(phase)
        if phase.accident == "probe":
            self.probe(parts[0])
        if phase.style in FITTING:
            return self.fit(phase, parts, lambda batch: apply(compute(batch)))
        if phase.style == "traced halves":
            compute, apply = (tf.function(each, autograph=False) for each in (compute, apply))

        def step(batch):
            apply(compute(batch))

        step = tf.function(step, autograph=False) if phase.style == "traced" else step
        for i, (inputs, token, target) in enumerate(parts):
            if i == 1 and phase.accident == "skipped step":
                compute(parts[0])
            if i == 1 and phase.accident == "failed step":
                with pytest.raises(tf.errors.InvalidArgumentError):
                    step((inputs, token - 9, target))
            step((inputs, token, target))

    def fit(self, phase, parts, step):
        class Custom(keras.Model):
            def train_step(self, data):
                step((*data[0], data[1]))
                return {"rows": hvd.allreduce(tf.shape(data[1])[0], op=hvd.Sum)}

            def call(self, inputs):
                return inputs

        model = self.model
        if phase.style == "train_step":
            model = Custom()
            model.compile()
        inputs, token, target = map(np.concatenate, zip(*parts))
        model.fit((inputs, token), target, len(parts[0][0]), shuffle=False, verbose=0)

    def probe(self, batch):
        """Computes reduced gradients that nothing applies, as for a log."""

        @tf.function(autograph=False)
        def norm():
            with hvd_tf.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = self.model(list(batch[:2]))
            return tf.linalg.global_norm(tape.gradient(loss, self.model.trainable_weights))

        assert norm() > 0

    def resume(self, folder):
        """Rank 0 loads the model, and the others make a new one."""
        suffix = "h5" if self.program.family == "legacy" else "keras"
        path = save_on_rank_0(self.model, folder / f"model.{suffix}")
        if hvd.rank() == 0:
            loaded = hvd.load_model(path)
            self.compile(loaded, loaded.optimizer)
        else:
            self.compile(network(hvd.rank()), self.optimizer())
        self.broadcast()

    def broadcast(self):
        callback = callbacks.BroadcastGlobalVariablesCallback(0)
        callback.set_model(self.model)
        callback.on_train_begin()


def each_of(grads, function):
    return [None if grad is None else function(grad) for grad in grads]


def check(seed, folder):
    program, data = draw(seed), np.random.RandomState(seed)
    shared, whole = Trainer(program, True), Trainer(program, False)
    for phase in program.phases:
        batches = [
            (
                np.float32(data.randn(ROWS, 4)),
                np.int32(data.randint(5, size=ROWS)),
                np.float32(data.randn(ROWS, 2)),
            )
            for _ in range(UPDATES)
        ]
        if phase.accident == "overflow":
            batches[0][2][1] = np.inf  # on rank 1, in the first pass
        before = whole.model.get_weights()[1]
        shared.run(phase, batches), whole.run_plainly(phase, batches)
        assert np.abs(whole.model.get_weights()[1] - before).max() > 1e-4
        assert_same_weights(shared.model, whole.model, 3e-5)
        if phase.then_resumes:
            shared.resume(folder)
            whole.second = whole.wrap(sgd(program.family, learning_rate=0.05))
            shared.second = shared.wrap(sgd(program.family, learning_rate=0.05))


@pytest.mark.skipif(IS_1, reason="1.15 has no train_step, and graph mode no custom loops")
@on(2)
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("SEEDS", "0:2").split(":"))))
def test_a_generated_program(seed, tmp_path):
    print(draw(seed))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras warns of every unused weight
        check(seed, tmp_path)
    keras.backend.clear_session()  # the ranks have made different numbers of layers
