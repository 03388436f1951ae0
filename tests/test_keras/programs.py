"""Generates Keras training programs from a seed, and runs them on a rank or in one process.

A program trains one model in several phases, each written in another style.
"""

import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from harness import covering

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._core.training import combinations as table
from test_keras.models import FAMILIES, IS_KERAS_3, adam, callbacks, keras, sgd

ROWS, UPDATES = 12, 5  # of the whole batch; of each phase
MEMBERS = 2
WIDTH = 14  # a variable needs over 64 elements to have a second share
FITTING = ("fit", "train_step")
STYLES = (*FITTING, "traced", "eager", "traced halves")


class Phase(NamedTuple):
    style: str
    is_compiled: bool
    reducer: str  # who reduces first
    heads: tuple  # those in the loss. The other head's weights are unused
    change: str  # what the script does to the gradients before it applies them
    has_second_optimizer: bool  # for the trunk, with a loss and a tape of its own
    accident: str
    early: object  # the member that joins in place of the last update, or None
    then_resumes: bool


class Program(NamedTuple):
    seed: int
    optimizer: str
    family: str
    clipping: dict
    options: dict
    is_sparse: bool
    has_process_set: bool
    has_local: bool
    has_loss_scale: bool
    phases: list

    @property
    def passes(self):
        return self.options["backward_passes_per_step"]

    def features(self):
        """Those of the first phase."""
        used = {
            table.SPARSE: self.is_sparse and not self.options.get("sparse_as_dense"),
            table.PROCESS_SET: self.has_process_set,
            table.LOCAL_VARIABLES: self.has_local,
            table.LOSS_SCALING: self.has_loss_scale,
            table.CLIPPING: self.clipping,
            table.XLA: self.phases[0].is_compiled,
            table.JOIN: self.phases[0].early is not None,
        }
        return covering.features_in(self.options, used)


def draw(seed):
    generator, features = random.Random(seed), covering.features_for(table.KERAS, seed)
    choice = generator.choice
    options = covering.options_for(features, generator, hvd.Compression.fp16)
    op, passes = options["op"], options["backward_passes_per_step"]
    has_loss_scale, has_local = table.LOSS_SCALING in features, table.LOCAL_VARIABLES in features
    steps_alone = table.LOCAL_STEPS in features
    if has_local:  # the loss is divided already where gradients are summed
        options["scale_local_gradients"] = op == hvd.Average and not steps_alone

    def phase(number):
        def has(feature):
            return feature in features and (number == 0 or choice([False, True]))

        is_compiled, early = has(table.XLA), choice(range(MEMBERS)) if has(table.JOIN) else None
        if table.SPARSE in features and passes > 1:  # XLA's dense passes do not mix with rows
            is_compiled = table.XLA in features
        styles = STYLES[:3] if is_compiled else STYLES
        style = styles[(seed + 3 * number) % len(styles)] if number < 2 else choice(styles)
        reducer = choice(["optimizer", "tape", "script", "optimizer" if IS_KERAS_3 else "compute"])
        if steps_alone and reducer != "compute":  # a tape or the script would average each step
            reducer = "optimizer"
        change = choice(["none", "scale", "clip" if table.CLIPPING in features else "none"])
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
        if number == 0 and has_loss_scale:
            accident = "overflow"
        if accident == "overflow" and not has_loss_scale:
            accident = "probe"
        if accident == "skipped step" and reducer == "compute" and passes > 1:
            accident = "none"  # compute_gradients has counted the pass by then
        if accident == "failed step" and is_compiled:
            accident = "none"  # XLA drops assertions
        if style == "fit":
            reducer, heads, change = "optimizer", (0, 1), "none"
        has_second = has_second and style not in FITTING and accident != "overflow"
        resumes = choice([False, False, True]) and not has_local  # one file has only the root's
        has_second, resumes = has_second and not steps_alone, resumes and not steps_alone
        return Phase(
            style, is_compiled, reducer, heads, change, has_second, accident, early, resumes
        )

    clipping = {"global_clipnorm": 0.5} if table.CLIPPING in features else {}
    # Adam would hide a gradient of the wrong size, and magnify the rounding of a small one.
    is_rounded = options.get("compression") is hvd.Compression.fp16
    optimizer = "sgd" if clipping or is_rounded else choice(["sgd", "adam"])
    is_covering = seed < len(covering.covering_set(table.KERAS))
    return Program(
        seed,
        optimizer,
        choice(FAMILIES),
        clipping,
        options,
        bool(features & {table.SPARSE, table.SPARSE_AS_DENSE}),
        table.PROCESS_SET in features,
        has_local,
        has_loss_scale,
        [phase(number) for number in range(2 if is_covering else 3)],
    )


def batches_of(phase, numbers):
    """The members take the rows in turn. An overflow is on the second, in the first pass."""
    batches = [
        (
            np.float32(numbers.randn(ROWS, WIDTH)),
            np.float32(numbers.randint(5, size=(ROWS, 1))),
            np.float32(np.eye(MEMBERS)[np.arange(ROWS) % MEMBERS]),
            np.float32(numbers.randn(ROWS, 2)),
        )
        for _ in range(UPDATES)
    ]
    if phase.accident == "overflow":
        batches[0][-1][1] = np.inf
    return batches


def network(program, seed):
    """Two heads on a trunk, with an embedding and a layer that is used twice. Keras names them.

    One kernel has a row for each member. So one process can train it as if it were local.
    """
    layers = keras.layers
    inputs, token, member = keras.Input([WIDTH]), keras.Input([1]), keras.Input([MEMBERS])
    embedding = (
        layers.Embedding(5, WIDTH) if program.is_sparse else layers.Dense(WIDTH, use_bias=False)
    )
    twice = layers.Dense(WIDTH, "tanh")
    trunk = twice(twice(inputs + layers.Flatten()(embedding(token))))
    trunk += layers.Dense(WIDTH, use_bias=False, name="by_member")(member)
    heads = [layers.Dense(1)(trunk) for _ in range(2)]
    model = keras.Model([inputs, token, member], layers.Concatenate()(heads))
    values = np.random.RandomState(seed)
    model.set_weights([values.uniform(-0.5, 0.5, each.shape) for each in model.get_weights()])
    if program.has_local:
        model.get_layer("by_member").set_weights([np.zeros([MEMBERS, WIDTH])])
    return model


class Trainer:
    """Runs a program as written on a team's ranks, or with no team, plainly on the whole batch."""

    def __init__(self, program, team=None):
        self.program, self.team, self.share = program, team, 1.0
        if team:  # makes every update that of the mean over the whole batch
            self.share /= MEMBERS if program.options["op"] == hvd.Sum else 1
            self.share /= (
                1 if program.options.get("average_aggregated_gradients") else program.passes
            )
        self.make_second_optimizer()
        offset = hvd.rank() - team.root if team else 0
        self.compile(network(program, program.seed + abs(offset)), self.optimizer())
        if team:
            self.broadcast()

    def make_second_optimizer(self):
        self.second = self.wrap(sgd(self.program.family, learning_rate=0.05))

    def optimizer(self):
        program = self.program
        plain = (adam if program.optimizer == "adam" else sgd)(program.family, **program.clipping)
        if not program.has_loss_scale:
            return plain
        return keras.mixed_precision.LossScaleOptimizer(
            plain, initial_scale=8.0, dynamic_growth_steps=2
        )

    def wrap(self, optimizer):
        if not self.team:
            return optimizer
        options = dict(self.program.options, process_set=self.team.process_set)
        return hvd.DistributedOptimizer(optimizer, **options)

    def compile(self, model, optimizer):
        self.model, optimizer = model, self.wrap(optimizer)
        self.local = model.get_layer("by_member").kernel if self.program.has_local else None
        if self.team and self.program.has_local:
            optimizer.register_local_var(self.local)
        model.compile(optimizer, "mse", loss_weights=[self.share])

    def layers(self):
        return [x for x in self.model.layers if x.weights and x.name != "by_member"]

    def outputs(self, batch, heads):
        (embedding, twice, *last), (inputs, token, member, _) = self.layers(), batch
        trunk = twice(twice(inputs + tf.reshape(embedding(token), [-1, WIDTH])))
        trunk += self.model.get_layer("by_member")(member)
        return tf.concat([last[head](trunk) for head in heads], 1)

    def distributed_tape(self, tape):
        names = ["op", "compression", "groups", "sparse_as_dense", "scale_local_gradients"]
        options = {name: x for name, x in self.program.options.items() if name in names}
        if isinstance(options.get("compression"), hvd.Compression.low_rank):
            del options["compression"]
        tape = hvd_tf.DistributedGradientTape(tape, process_set=self.team.process_set, **options)
        if self.program.has_local:
            tape.register_local_source(self.local)
        return tape

    def gradients(self, phase, optimizer, weights, heads, batch):
        program, reducer = self.program, phase.reducer if self.team else "plain"
        is_scaled = program.has_loss_scale and optimizer is not self.second
        with tf.GradientTape() as tape:
            errors = self.outputs(batch, heads) - tf.gather(batch[-1], heads, axis=1)
            loss = tf.reduce_mean(errors**2) * self.share
            if is_scaled and reducer != "compute":
                loss = optimizer.scale_loss(loss) if IS_KERAS_3 else optimizer.get_scaled_loss(loss)
        if reducer == "compute":
            compute = getattr(optimizer, "compute_gradients", None) or optimizer._compute_gradients
            grads = [grad for grad, _ in compute(loss, weights, tape=tape)]
        else:
            tape = self.distributed_tape(tape) if reducer == "tape" else tape
            grads = tape.gradient(loss, weights)
        is_dense = program.options.get("sparse_as_dense") or phase.is_compiled
        if is_dense and reducer in ("plain", "script"):
            grads = [grad if grad is None else tf.convert_to_tensor(grad) for grad in grads]
        shared = [i for i, x in enumerate(weights) if grads[i] is not None and x is not self.local]
        for i in shared if reducer == "script" else []:
            op, process_set = program.options["op"], self.team.process_set
            grads[i] = hvd_tf.allreduce(grads[i], op=op, process_set=process_set)
        if is_scaled and not IS_KERAS_3 and reducer != "compute":
            grads = optimizer.get_unscaled_gradients(grads)
        if phase.change == "clip":  # without the local gradient, which differs between the ranks
            clipped = dict(zip(shared, tf.clip_by_global_norm([grads[i] for i in shared], 0.7)[0]))
            return [clipped.get(i, grad) for i, grad in enumerate(grads)]
        if phase.change == "scale":
            return [grad if grad is None else tf.math.scalar_mul(0.5, grad) for grad in grads]
        return grads

    def halves(self, phase):
        """The two halves of a step: one computes all gradients, and the other applies them."""
        trunk = [weight for layer in self.layers()[:2] for weight in layer.weights]
        jobs = [(self.model.optimizer, self.model.trainable_weights, phase.heads)]
        jobs += [(self.second, trunk, (0,))] * phase.has_second_optimizer

        def compute(batch):
            tf.debugging.assert_non_negative(batch[1])
            return [self.gradients(phase, *job, batch) for job in jobs]

        def apply(all_grads):
            for (optimizer, weights, _), grads in zip(jobs, all_grads):
                optimizer.apply_gradients(list(zip(grads, weights)))

        return compute, apply

    def run_plainly(self, phase, batches):
        compute, apply = self.halves(phase)
        for batch in batches if phase.early is None else batches[:-1]:
            apply(compute(batch))
        if phase.early is None:
            return
        # The early member's rows count as zeros, and what is local to it stays as it is.
        local = list(filter(self.is_local, self.variables()))
        before, self.share = [each.numpy() for each in local], 1 / MEMBERS
        apply(compute([each[1 - phase.early :: MEMBERS] for each in batches[-1]]))
        self.share = 1.0
        for variable, old in zip(local, before):
            variable.assign(np.where(np.arange(MEMBERS)[:, None] == phase.early, old, variable))

    def variables(self):
        state = self.model.optimizer.variables
        return [*(state() if callable(state) else state), *self.model.weights]

    def is_local(self, variable):
        return self.program.has_local and variable.shape == self.local.shape

    def run(self, phase, batches):
        member, passes = self.team.rank, self.program.passes
        if member is not None:
            parts = [
                tuple(np.array_split(each[member::MEMBERS], passes)[i] for each in batch)
                for batch in (batches[:-1] if member == phase.early else batches)
                for i in range(passes)
            ]
            self.train(phase, parts)
        if phase.early is not None or "sync_every" in self.program.options:
            hvd_tf.join()

    def train(self, phase, parts):
        compute, apply = self.halves(phase)
        trace = functools.partial(tf.function, autograph=False, jit_compile=phase.is_compiled)
        if phase.accident == "probe":
            self.probe(parts[0])
        if phase.style in FITTING:
            return self.fit(phase, parts, lambda batch: apply(compute(batch)))
        if phase.style == "traced halves":
            compute, apply = trace(compute), trace(apply)

        def step(batch):
            apply(compute(batch))

        step = trace(step) if phase.style == "traced" else step
        for i, (inputs, token, *rest) in enumerate(parts):
            if i == 1 and phase.accident == "skipped step":
                compute(parts[0])
            if i == 1 and phase.accident == "failed step":
                with pytest.raises(tf.errors.InvalidArgumentError):
                    step((inputs, token - 9, *rest))
            step((inputs, token, *rest))

    def fit(self, phase, parts, step):
        process_set = self.team.process_set

        class Custom(keras.Model):
            def train_step(self, data):
                step((*data[0], data[1]))
                rows = tf.shape(data[1])[0]
                return {"rows": hvd_tf.allreduce(rows, op=hvd.Sum, process_set=process_set)}

            def call(self, inputs):
                return inputs

        model = self.model
        if phase.style == "train_step":
            model = Custom()
            model.compile()
        model.jit_compile, model.train_function = phase.is_compiled, None
        *inputs, target = map(np.concatenate, zip(*parts))
        model.fit(tuple(inputs), target, len(parts[0][0]), shuffle=False, verbose=0)

    def probe(self, batch):
        """Computes reduced gradients that nothing applies, as for a log."""

        @tf.function(autograph=False)
        def norm():
            with self.distributed_tape(tf.GradientTape()) as tape:
                loss = self.model(list(batch[:-1]))
            return tf.linalg.global_norm(tape.gradient(loss, self.model.trainable_weights))

        assert norm() > 0

    def resume(self, folder):
        """The root loads the model, and the others make a new one."""
        if hvd.rank() == self.team.root:
            path = str(folder / ("model.h5" if self.program.family == "legacy" else "model.keras"))
            self.model.save(path)
            loaded = hvd.load_model(path)
            self.compile(loaded, loaded.optimizer)
        else:
            self.compile(network(self.program, hvd.rank()), self.optimizer())
        self.broadcast()

    def broadcast(self):
        callback = callbacks.BroadcastGlobalVariablesCallback(self.team.root)
        callback.set_model(self.model)
        callback.on_train_begin()

    def weights(self, member):
        """Of a local variable, the member's own row."""
        return [x.numpy()[member] if x is self.local else x.numpy() for x in self.model.weights]


class Members:
    """The reference for ``sync_every``: a plain trainer for each member, and NumPy's means."""

    def __init__(self, program):
        self.period = program.options["sync_every"]
        self.trainers = [Trainer(program) for _ in range(MEMBERS)]
        self.layers = self.trainers[0].layers

    def run_plainly(self, phase, batches):
        for step, batch in enumerate(batches, 1):
            members = [x for x in range(MEMBERS) if step < len(batches) or x != phase.early]
            for member in members:
                compute, apply = self.trainers[member].halves(phase)
                apply(compute([each[member::MEMBERS] for each in batch]))
            if step % self.period == 0:
                self.combine(members)
        # A member that has stopped early takes part only with updates of the last round.
        self.combine(range(MEMBERS) if (len(batches) - 1) % self.period else members)
        if phase.early is not None:
            early, last = self.trainers[phase.early], self.trainers[1 - phase.early]
            for own, theirs in zip(early.variables(), last.variables()):
                if not early.is_local(own):
                    own.assign(theirs)

    def combine(self, members):
        for weights in zip(*(self.trainers[member].model.weights for member in members)):
            mean = np.mean([weight.numpy() for weight in weights], 0)
            for weight in [] if self.trainers[0].is_local(weights[0]) else weights:
                weight.assign(mean)

    def weights(self, member):
        return self.trainers[member].weights(member)
