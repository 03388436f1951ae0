"""Generates v1 training programs from a seed, and runs them on a rank or in one process."""

import collections
import contextlib
import functools
import random

import numpy as np
import pytest
import tensorflow as tf
from harness import covering, reference
from harness.graphs import v1

import hvd_tf as hvd
from hvd_tf._core.training import combinations as table

ROWS, EVENTS = 6, 24
WIDTH = 40  # a variable needs over 64 elements to have a second share
SHAPES = {"kernel": (WIDTH, 2), "bias": (2,), "gain": (), "table": (WIDTH, 2), "unused": (2,)}
OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.05, 0.9),
    "adam": lambda: v1.train.AdamOptimizer(0.02, epsilon=1e-2),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
}
CLIP = 0.5

Optimizer = collections.namedtuple("Optimizer", "kind scaler options")
Loss = collections.namedtuple("Loss", "optimizer uses is_clipped")
Event = collections.namedtuple("Event", "kind loss")


class Program:
    """What to build and run. Every rank draws the same.

    The first loss and its optimizer have all of the features, and the others some of them.
    """

    def __init__(self, seed, features):
        draw = random.Random(seed)
        self.seed = draw.getrandbits(31)
        self.is_eager, self.is_compiled = table.EAGER in features, table.XLA in features
        self.has_process_set = table.PROCESS_SET in features
        self.is_sparse = bool(features & {table.SPARSE, table.SPARSE_AS_DENSE})
        shared = ["kernel", "bias", "gain", "table"]
        self.local = draw.choice(["bias", "table"]) if table.LOCAL_VARIABLES in features else None
        shared = [name for name in shared if name != self.local]
        fewer = covering.some_of(table.V1, features, draw, 0.6) | features & {table.SPARSE_AS_DENSE}
        self.optimizers = [
            self._optimizer(draw, x) for x in [features, fewer][: draw.randint(1, 2)]
        ]
        local, clips = [self.local] * bool(self.local), table.CLIPPING in features
        self.losses = [Loss(0, shared + local, clips)] + [
            Loss(
                draw.randrange(len(self.optimizers)),
                draw.sample(shared, draw.randint(1, len(shared))) + local * draw.randint(0, 1),
                clips and draw.random() < 0.5,
            )
            for _ in range(draw.randint(0, 1 if self.is_compiled else 2))
        ]
        self.sync_every = self.optimizers[0].options.get("sync_every")
        if self.sync_every:  # the reference counts one round at a time
            del self.optimizers[1:], self.losses[1:]
        # TensorFlow's loss scaler cannot update reference variables.
        needs_resource = features & {table.LOSS_SCALING, table.EAGER, table.XLA}
        self.is_resource = draw.random() < 0.5 or bool(needs_resource)
        # Then the ranks' states are meant to differ, so each starts and resumes on its own.
        self.has_own_state = bool(
            features & {table.LOCAL_VARIABLES, table.ADASUM, table.LOCAL_STEPS}
        )
        self.last_to_join = draw.randrange(2)
        self.events = self._events(draw, table.JOIN in features)

    def _optimizer(self, draw, features):
        scaler = draw.choice(["inside", "outside"]) if table.LOSS_SCALING in features else None
        options = covering.options_for(features, draw, hvd.Compression.fp16)
        if table.LOCAL_VARIABLES in features:
            options["scale_local_gradients"] = draw.random() < 0.7
        return Optimizer(draw.choice(sorted(OPTIMIZERS)), scaler, options)

    def _events(self, draw, joins):
        events, passes = [], collections.Counter()
        join_at = draw.randrange(EVENTS - 4) if joins else None
        for i in range(EVENTS):
            index = draw.choice([0, *range(len(self.losses))])
            spec = self.optimizer_of(index)
            kinds = ["train"] * 16 + ["resume"] * (not self.is_eager and not self.is_compiled)
            kinds += ["overflow"] * 3 * bool(spec.scaler)
            # XLA drops assertions. TensorFlow's sparse Adam decays its moments in a run that fails.
            if not self.is_compiled and not (spec.kind == "adam" and self.stays_sparse(index)):
                kinds += ["fail"] * 2
            kind = draw.choice(kinds)
            events.append(Event(kind, index))
            passes[index] += kind in ("train", "overflow")
            if kind == "resume":
                passes.clear()
            if i == join_at:  # the ranks finish their updates together, and one then makes two more
                for each in range(len(self.losses)):
                    events += [Event("train", each)] * (-passes[each] % self.passes(each))
                events += [Event("train alone", 0)] * 2 * self.passes(0) + [Event("join", 0)]
        return events

    def optimizer_of(self, index):
        return self.optimizers[self.losses[index].optimizer]

    def passes(self, index):
        return self.optimizer_of(index).options["backward_passes_per_step"]

    def stays_sparse(self, index):
        options = self.optimizer_of(index).options
        # Under Adasum no gradient travels, so XLA has no reason to make one dense.
        is_made_dense = self.is_compiled and options["op"] != hvd.Adasum
        return self.is_sparse and not options.get("sparse_as_dense") and not is_made_dense

    def features(self):
        first = self.optimizers[0]
        is_dense = first.options.get("sparse_as_dense")
        used = {
            table.SPARSE: self.is_sparse and not is_dense,
            table.PROCESS_SET: self.has_process_set,
            table.LOCAL_VARIABLES: self.local in self.losses[0].uses,
            table.LOSS_SCALING: first.scaler,
            table.CLIPPING: self.losses[0].is_clipped,
            table.EAGER: self.is_eager,
            table.XLA: self.is_compiled,
            table.JOIN: Event("train alone", 0) in self.events,
        }
        return covering.features_in(first.options, used)

    def tolerance(self):
        compressions = [each.options.get("compression") for each in self.optimizers]
        return 3e-3 if hvd.Compression.fp16 in compressions else 1e-4

    def trainers(self, event, team):
        """The members that run this event's step, by their number in the team."""
        return [self.last_to_join] if self.events[event].kind == "train alone" else range(team.size)

    def batch(self, event, team, member):
        """An overflow is in one row, and so on one rank."""
        numbers = np.random.RandomState(self.seed + event)
        factors = np.ones(ROWS, np.float32)
        if self.events[event].kind == "overflow":
            factors[numbers.randint(ROWS)] = np.inf
        x, ids = (
            np.float32(numbers.normal(size=(ROWS, WIDTH))),
            np.int32(numbers.randint(4, size=ROWS)),
        )
        return [each[member :: team.size] for each in (x, ids * 11 + event % 6, factors)]

    def __repr__(self):
        return repr(vars(self))


class Model:
    """The variables and the losses."""

    def __init__(self, program, offset=0):
        self.program, numbers = program, np.random.RandomState(program.seed)
        values = {n: np.float32(numbers.normal(0, 0.5, s) + offset) for n, s in SHAPES.items()}
        self.weights = {
            name: v1.Variable(value, name=name, use_resource=program.is_resource)
            for name, value in values.items()
        }

    def loss(self, index, x, ids, factors, fails):
        if not self.program.is_compiled:
            with tf.control_dependencies([tf.Assert(~fails, ["a failed step"])]):
                x = tf.identity(x)

        def rows(w):
            return (
                tf.gather(w, ids)
                if self.program.is_sparse
                else tf.matmul(tf.one_hot(ids, WIDTH), w)
            )

        terms = {
            "kernel": lambda w: tf.matmul(x, w) * 0.3,
            "bias": lambda w: w + x[:, :2],
            "gain": lambda w: w * x[:, 1:3],
            "table": lambda w: rows(w) * x[:, :1],
        }
        outputs = sum(terms[name](self.weights[name]) for name in self.program.losses[index].uses)
        return tf.reduce_mean(tf.sin(outputs) * factors[:, None])

    def clipped(self, pairs, index):
        """Leaves out the local variable, which would give each rank another norm."""
        local = self.weights.get(self.program.local)
        grads, variables = zip(*[(g, x) for g, x in pairs if g is not None and x is not local])
        if self.program.losses[index].is_clipped:
            grads = tf.clip_by_global_norm(list(map(tf.convert_to_tensor, grads)), CLIP)[0]
        return [*zip(grads, variables), *((g, x) for g, x in pairs if g is not None and x is local)]


def placeholders(team):
    rows = ROWS // team.size
    inputs = [(tf.float32, [rows, WIDTH]), (tf.int32, [rows]), (tf.float32, [rows])]
    return [*(v1.placeholder(*x) for x in inputs), v1.placeholder_with_default(False, [])]


class Distributed:
    """The program as a user would write it."""

    def __init__(self, program, team, name, checkpoint):
        self.program, self._team, self._name = program, team, name
        self._saves = program.has_own_state or hvd.rank() == team.root
        self._checkpoint = f"{checkpoint} of {hvd.rank()}"
        self._start(restores=False)

    def _start(self, restores):
        program, root = self.program, self._team.root
        with contextlib.nullcontext() if program.is_eager else tf.Graph().as_default():
            self._model = Model(program, 0 if program.has_own_state else hvd.rank() - root)
            self._optimizers = list(map(self._optimizer, program.optimizers))
            self._steps = [functools.partial(self._step, i) for i in range(len(program.losses))]
            if program.is_compiled:
                self._steps = [
                    tf.function(x, autograph=False, jit_compile=True) for x in self._steps
                ]
            if program.is_eager:
                hvd.broadcast_variables(list(self._model.weights.values()), root)
                return
            self._inputs = placeholders(self._team)
            if program.is_compiled:
                self._steps = [step(*self._inputs) for step in self._steps]
            else:  # all gradients first, so that each update must find the passes of its own
                computed = [self._compute(i, *self._inputs) for i in range(len(program.losses))]
                self._steps = [self._apply(*each) for each in enumerate(computed)]
            self._saver = v1.train.Saver()
            self._session = v1.Session(config=hvd.session_config())
            self._session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            if restores and self._saves:
                self._saver.restore(self._session, self._checkpoint)
            if not program.has_own_state:
                self._session.run(hvd.broadcast_global_variables(root))

    def _optimizer(self, spec):
        def scaled(optimizer, place):
            if spec.scaler != place:
                return optimizer
            scale = v1.train.experimental.DynamicLossScale(8, increment_period=3)
            return v1.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale)

        inner, process_set = scaled(OPTIMIZERS[spec.kind](), "inside"), self._team.process_set
        ours = hvd.DistributedOptimizer(inner, self._name, process_set=process_set, **spec.options)
        if self.program.local:
            ours.register_local_var(self._model.weights[self.program.local])
        return scaled(ours, "outside")

    def _compute(self, index, *inputs):
        loss = functools.partial(self._model.loss, index, *inputs)
        optimizer = self._optimizers[self.program.losses[index].optimizer]
        weights = list(self._model.weights.values())
        return optimizer.compute_gradients(loss if self.program.is_eager else loss(), weights)

    def _apply(self, index, pairs):
        optimizer = self._optimizers[self.program.losses[index].optimizer]
        return optimizer.apply_gradients(self._model.clipped(pairs, index))

    def _step(self, index, *inputs):
        self._apply(index, self._compute(index, *inputs))
        return tf.constant(True)

    def _run(self, index, values):
        if self.program.is_eager:
            return self._steps[index](*map(tf.constant, values))
        return self._session.run(self._steps[index], dict(zip(self._inputs, values)))

    def play(self, event):
        program, team = self.program, self._team
        kind, index = program.events[event]
        if kind == "resume":
            if self._saves:
                with self._session.graph.as_default():
                    self._saver.save(self._session, self._checkpoint, write_meta_graph=False)
            self.close()
            self._start(restores=True)
        elif kind == "join" and program.is_eager:
            hvd.join()
        elif kind == "join":
            with self._session.graph.as_default():
                self._session.run(hvd.join())
        elif team.rank in program.trainers(event, team):
            failure = pytest.raises(tf.errors.InvalidArgumentError, match="a failed step")
            with failure if kind == "fail" else contextlib.nullcontext():
                self._run(index, [*program.batch(event, team, team.rank), kind == "fail"])

    def weights(self):
        if self.program.is_eager:
            return {name: weight.numpy() for name, weight in self._model.weights.items()}
        return self._session.run(self._model.weights)

    def close(self):
        if not self.program.is_eager:
            self._session.close()


class OneProcess:
    """Plain optimizers take each member's turn. NumPy sums the passes and combines the members."""

    def __init__(self, program, team):
        self.program, self._team = program, team
        self._passes = collections.defaultdict(list)
        self._updates = collections.Counter()  # by member, in its unfinished round
        self._stale = set()  # the members that have missed the end of a round
        with tf.Graph().as_default():
            self._model, self._inputs = Model(program), placeholders(team)
            optimizers = [OPTIMIZERS[spec.kind]() for spec in program.optimizers]
            self._parts = [
                self._build(i, optimizers[loss.optimizer]) for i, loss in enumerate(program.losses)
            ]
            self._variables = {each.op.name: each for each in v1.global_variables()}
            # Only the first optimizer steps while a rank has joined.
            names = [x.op.name for x in (*self._model.weights.values(), *optimizers[0].variables())]
            self._copied_at_join = [x for x in names if x.split("/")[0] != program.local]
            self._session = v1.Session(config=hvd.session_config())
            self._session.run(v1.global_variables_initializer())
        self._states = [self._session.run(self._variables) for _ in range(team.size)]

    def _build(self, index, optimizer):
        grads, fed, pairs = {}, {}, []
        names = self.program.losses[index].uses
        weights = [self._model.weights[name] for name in names]
        for name, weight, grad in zip(
            names, weights, tf.gradients(self._model.loss(index, *self._inputs), weights)
        ):
            if name == "table" and self.program.stays_sparse(index):
                grads[name], rows = (grad.values, grad.indices), v1.placeholder(tf.int32, [None])
                fed[name] = v1.placeholder(tf.float32, [None, 2]), rows
                pairs.append((tf.IndexedSlices(*fed[name], tf.shape(weight)), weight))
            else:
                grads[name] = tf.convert_to_tensor(grad)
                fed[name] = v1.placeholder(tf.float32, weight.shape)
                pairs.append((fed[name], weight))
        return grads, fed, optimizer.apply_gradients(self._model.clipped(pairs, index))

    def _run(self, member, fetches, feed):
        """With that member's variables."""
        state, loads = self._states[member], {n: x.initializer for n, x in self._variables.items()}
        self._session.run(loads, {op.inputs[1]: state[name] for name, op in loads.items()})
        result = self._session.run(fetches, feed)
        self._states[member] = self._session.run(self._variables)
        return result

    def play(self, event):
        program = self.program
        kind, index = program.events[event]
        if kind == "resume":
            self._passes.clear()  # checkpoints hold no unfinished step
            self._updates.clear()
        if kind == "join":
            self._combine([x for x in +self._updates if x not in self._stale])
            self._updates.clear(), self._stale.clear()
            last = self._states[program.last_to_join]
            for state in self._states:
                state.update({name: last[name] for name in self._copied_at_join})
        if kind in ("resume", "fail", "join"):
            return
        members = program.trainers(event, self._team)
        for member in members:
            feed = dict(zip(self._inputs, program.batch(event, self._team, member)))
            self._passes[index, member].append(self._run(member, self._parts[index][0], feed))
        if len(self._passes[index, members[0]]) == program.passes(index):
            with np.errstate(invalid="ignore"):
                self._update(index, {member: self._total(index, member) for member in members})

    def _total(self, index, member):
        passes = self._passes.pop((index, member))
        if len(passes) == 1:
            return passes[0]
        is_mean = self.program.optimizer_of(index).options.get("average_aggregated_gradients")
        op = hvd.Average if is_mean else hvd.Sum
        return {x: combined([each[x] for each in passes], op, len(passes)) for x in passes[0]}

    def _update(self, index, grads):
        options, (_, fed, step) = self.program.optimizer_of(index).options, self._parts[index]
        shared = [name for name in fed if name != self.program.local]
        size, is_adasum = self._team.size, options["op"] == hvd.Adasum
        for name in [] if is_adasum else fed:
            if name in shared and self.program.sync_every:
                continue
            if name in shared:
                total = combined([each[name] for each in grads.values()], options["op"], size)
            for each in grads.values():
                if name in shared:
                    each[name] = total
                elif options.get("scale_local_gradients", True):
                    each[name] = combined([each[name]], hvd.Average, size)
        if not all(np.isfinite(each).all() for each in tf.nest.flatten(grads)):
            # A scaler around our optimizer does not call it for such a step.
            is_counted = self.program.optimizer_of(index).scaler == "inside"
            return self._count(list(grads)) if is_counted else None
        before = self._states[min(grads)]
        for member, each in grads.items():
            self._run(member, step, {fed[name]: each[name] for name in fed})
        for name in shared if is_adasum else []:
            change = reference.adasum([self._states[x][name] - before[name] for x in grads])
            for member in grads:
                self._states[member][name] = np.float32(before[name] + change)
        self._count(list(grads))

    def _count(self, members):
        if self.program.sync_every:
            self._updates.update(members)
            if self._updates[members[0]] == self.program.sync_every:
                self._combine(members)

    def _combine(self, members):
        self._stale = set(range(self._team.size)) - set(members)
        for name in SHAPES.keys() - {self.program.local} if members else ():
            mean = np.mean([self._states[member][name] for member in members], 0)
            for member in members:
                self._states[member][name], self._updates[member] = mean, 0

    def weights(self):
        return {name: self._states[self._team.rank][name] for name in SHAPES}

    def close(self):
        self._session.close()


def combined(grads, op, size):
    """A sparse gradient is a pair of values and rows. Those of one process repeat rows too."""
    divisor = size if op == hvd.Average else 1
    if isinstance(grads[0], tuple):
        values, rows = map(np.concatenate, zip(*grads))
        return values / divisor, rows
    return (np.max if op == hvd.Max else np.sum)(grads, 0) / divisor
