"""Generates whole training programs from a seed, and runs them on a rank or in one process."""

import contextlib
import io
import random

import numpy as np
import torch
from harness import covering, reference
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvd_tf.torch as hvd
from hvd_tf._core.training import combinations as table
from test_torch.models import digits

WIDTH, BLOCKS, STEPS = 9, 4, 11
OPTIMIZERS = [
    (torch.optim.SGD, dict(lr=0.05)),
    (torch.optim.Adagrad, dict(lr=0.05, eps=1e-3)),
    # These cannot take a gradient that is sometimes sparse.
    (torch.optim.SGD, dict(lr=0.05, momentum=0.9)),
    (torch.optim.AdamW, dict(lr=0.02, eps=1e-3, weight_decay=0.3)),
    (torch.optim.RMSprop, dict(lr=0.01, eps=1e-3, weight_decay=0.1)),
]


class BadBatch(Exception):
    pass


def fail(_):
    raise BadBatch


def layer(x, weight, bias, dtype):
    return (x.to(dtype) @ weight.to(dtype) + bias.to(dtype)).tanh().double()


def run_backward(scaler, loss):
    scaler.scale(loss).backward()


def run_update(scaler, optimizer):
    scaler.step(optimizer)


class Model(nn.Module):
    """Float64, so that the comparison is tight. Mixed precision casts each block to float16."""

    def __init__(self, is_sparse, optimizers):
        super().__init__()
        self.table = nn.Embedding(10, WIDTH, sparse=is_sparse)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS))
        self.blocks[3].weight = self.blocks[0].weight
        # GradScaler refuses an optimizer without gradients, so each has one that is always used.
        self.anchors = nn.ParameterList(torch.ones(1) for _ in range(optimizers))
        self.double()

    def loss(self, draw, dtype, fails, layer):
        first = draw.randrange(1000)
        images, labels = (each[first : first + 4] for each in digits())
        x = images[:, 18 : 18 + WIDTH].double().requires_grad_()
        if draw.random() < 0.5:
            x = x + self.table(labels)
        for position in range(draw.randint(1, 4)):
            block = draw.choice(self.blocks)

            def apply(x, block=block):
                return layer(x, block.weight, block.bias, dtype)

            reentrant = draw.choice([None, None, True, False])
            x = apply(x) if reentrant is None else checkpoint(apply, x, use_reentrant=reentrant)
            if fails and position == 0:
                x.register_hook(fail)
        if draw.random() < 0.2:  # the table's gradient is then dense, on this rank at least
            x = x @ self.table.weight[:WIDTH]
        if draw.random() < 0.5:
            return x.square().mean()
        return nn.functional.cross_entropy(x, labels % WIDTH)


class Program:
    """Draws every choice from the seed. With `is_plain`, it is the reference, on plain optimizers.

    The reference is one process that takes all members' batches. Adasum, Max and `sync_every` have
    no such meaning, so there each member takes its own, and NumPy combines the results.

    With a `compiler`, the blocks are compiled, and so are the calls of `backward` and `step`.
    """

    def __init__(self, seed, features, team, is_plain, compiler=None):
        self.compile = torch.compile(backend=compiler) if compiler else lambda function: function
        self.seed, self.team, self.is_plain = seed, team, is_plain
        self.draw = draw = random.Random(seed)
        self.options = covering.options_for(features, draw, hvd.Compression.fp16)
        self.op = self.options["op"]
        self.sync_every = self.options.get("sync_every")
        self.alone = is_plain and self.op in (hvd.Average, hvd.Sum) and not self.sync_every
        self.updates = 0  # in the unfinished round
        self.is_sparse = bool(features & {table.SPARSE, table.SPARSE_AS_DENSE})
        self.is_mixed, self.clips = table.LOSS_SCALING in features, table.CLIPPING in features
        self.join_at = draw.randrange(STEPS - 1) if table.JOIN in features else None
        self.is_rounded = self.options.get("compression") is hvd.Compression.fp16
        kinds = OPTIMIZERS[: 2 if self.is_sparse else None]
        if self.is_rounded:  # an adaptive rule would magnify the rounding
            kinds = [each for each in kinds if each[0] is torch.optim.SGD]
        self.kinds = draw.choices(kinds, k=1 if self.sync_every else draw.randint(1, 3))
        self.has_names = draw.random() < 0.5
        # A large scale overflows by itself, but compression would make it do so sooner.
        scale, interval = (8.0, 4) if self.is_rounded else (2.0**17, 2)
        self.scaler = torch.amp.GradScaler("cpu", scale, 2, 0.5, interval, self.is_mixed)
        self.scaler.scale(torch.ones(()))
        self.log = []
        self.build()

    def features(self):
        """Those that the finished run has had."""
        used = {
            table.SPARSE: self.is_sparse and not self.options.get("sparse_as_dense"),
            table.PROCESS_SET: self.team.size < hvd.size(),
            table.LOSS_SCALING: self.is_mixed,
            table.CLIPPING: "clip" in self.log,
            table.JOIN: "one rank goes on alone" in self.log,
        }
        return covering.features_in(self.options, used)

    def build(self):
        torch.manual_seed(self.seed)
        self.model = model = Model(self.is_sparse, len(self.kinds))
        self.weights = [*model.table.parameters(), *model.blocks.parameters()]
        if self.alone and self.op == hvd.Average:
            for parameter in model.parameters():
                parameter.register_hook(lambda grad: grad / self.team.size)
        draw = random.Random(f"{self.seed} owners")
        # A parameter may belong to no optimizer, or to several.
        share = 0.9 / len(self.kinds) ** 0.7
        self.optimizers = []
        for (kind, settings), anchor in zip(self.kinds, model.anchors):
            optimizer = kind(
                [*(p for p in self.weights if draw.random() < share), anchor], **settings
            )
            if not self.is_plain:
                names = model.named_parameters() if self.has_names else None
                optimizer = hvd.DistributedOptimizer(
                    optimizer, names, process_set=self.team.process_set, **self.options
                )
            self.optimizers.append(optimizer)

    def happens(self, event, chance):
        result = self.draw.random() < chance
        self.log += [event] * result
        return result

    def some_ranks(self):
        """Ranks go by their number in the team."""
        return self.draw.sample(range(self.team.size), self.draw.randint(1, self.team.size))

    def zero_grad(self, set_to_none, by_model):
        for each in [self.model] if by_model else self.optimizers:
            each.zero_grad(set_to_none)

    def backward(self, ranks, fails=False, overflows=()):
        batch, mine = self.draw.random(), self.trainers if self.alone else [self.team.rank]
        for rank in sorted(set(ranks) & set(mine)):
            draw = random.Random(f"{batch} {rank}")
            dtype = torch.half if self.is_mixed else torch.double
            loss = self.model.loss(draw, dtype, fails, self.compile(layer))
            loss = loss + sum(self.model.anchors).square().sum() * draw.random()
            loss = loss * (torch.inf if rank in overflows else 1)
            with contextlib.suppress(BadBatch):
                self.compile(run_backward)(self.scaler, loss)

    def resume(self, ranks):
        """These ranks build everything again, from a checkpoint."""
        self.model.zero_grad()
        if not self.is_plain and self.team.rank in ranks:
            file, frozen = io.BytesIO(), [not p.requires_grad for p in self.weights]
            torch.save([x.state_dict() for x in [self.model, *self.optimizers]], file)
            self.build()
            states = torch.load(io.BytesIO(file.getvalue()))
            for each, state in zip([self.model, *self.optimizers], states):
                each.load_state_dict(state)
            for parameter, is_frozen in zip(self.weights, frozen):
                parameter.requires_grad_(not is_frozen)

    def gathered(self, value):
        if len(self.trainers) == 1:
            return [value]
        process_set = self.team.process_set
        return [hvd.broadcast_object(value, r, process_set=process_set) for r in self.team.ranks]

    def take_maximum(self, weights):
        """The reference's reduction for Max. A missing gradient counts as zeros."""
        everyones = self.gathered([p.grad for p in weights])
        for parameter, grads in zip(weights, zip(*everyones)):
            if any(grad is not None for grad in grads):
                dense = [torch.zeros_like(parameter) if x is None else x.to_dense() for x in grads]
                parameter.grad = torch.tensor(np.max([each.numpy() for each in dense], 0))

    def share_overflow(self, weights):
        """Under Adasum gradients stay local, but all ranks must skip the same steps."""
        mine = [p.grad is not None and not p.grad.to_dense().isfinite().all() for p in weights]
        for parameter, overflows in zip(weights, zip(*self.gathered(mine))):
            if any(overflows):
                parameter.grad = torch.full_like(parameter, torch.inf)

    def update(self, optimizer):
        weights = optimizer.param_groups[0]["params"]
        if self.alone or not self.is_plain:
            return self.take_step(optimizer, weights)
        if self.sync_every:
            self.take_step(optimizer, weights)
            self.updates = (self.updates + 1) % self.sync_every
            return self.updates or self.take_means()
        if self.op == hvd.Max:
            self.take_maximum(weights)
            return self.take_step(optimizer, weights)
        if self.is_mixed:
            self.share_overflow(weights)
        before = [p.detach().clone() for p in weights]
        self.take_step(optimizer, weights)
        everyones = self.gathered([(p.detach() - x).numpy() for p, x in zip(weights, before)])
        for parameter, start, changes in zip(weights, before, zip(*everyones)):
            parameter.data.copy_(start + torch.tensor(reference.adasum(changes)))

    def take_means(self):
        weights = self.optimizers[0].param_groups[0]["params"]
        everyones = self.gathered([p.detach().numpy() for p in weights])
        for parameter, values in zip(weights, zip(*everyones)):
            parameter.data.copy_(torch.tensor(np.mean(values, 0)))

    def may_use_closure(self):
        return not self.is_mixed and self.op != hvd.Max and len(self.trainers) > 1

    def take_step(self, optimizer, weights):
        skip = contextlib.nullcontext
        if self.clips and self.happens("clip", 0.5):
            if not (self.is_plain or self.is_mixed or self.op == hvd.Adasum):
                optimizer.synchronize()
                skip = optimizer.skip_synchronize
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([p for p in weights if p is not self.model.table.weight], 0.2)
        elif self.may_use_closure() and self.happens("closure", 0.2):
            ranks = self.some_ranks()
            return optimizer.step(lambda: self.backward(ranks))
        with skip():
            self.compile(run_update)(self.scaler, optimizer)

    def step(self, joins_before_updating):
        draw, everyone = self.draw, range(self.team.size)
        if len(self.trainers) > 1 and not self.sync_every and self.happens("resume", 0.1):
            self.resume(self.some_ranks())
        if self.happens("some ranks drop a batch", 0.2):
            self.model.zero_grad()
            ranks, by_model = self.some_ranks(), draw.random() < 0.5
            self.backward(ranks, fails=draw.random() < 0.5)
            if self.alone or self.team.rank in ranks:
                self.zero_grad(True, by_model)
        elif not self.happens("keep the gradients", 0.15):
            self.zero_grad(draw.random() < 0.7, draw.random() < 0.5)
        passes = self.options["backward_passes_per_step"]
        # GradScaler refuses an optimizer without gradients, and local ones bring an idle rank none.
        stays_local = self.op == hvd.Adasum or self.sync_every
        may_idle = len(self.trainers) > 1 and not (self.is_mixed and stays_local)
        for _ in range(draw.randint(1, 4) if self.happens("other passes", 0.2) else passes):
            ranks = self.some_ranks() if may_idle and self.happens("idle ranks", 0.2) else everyone
            overflows = self.some_ranks() if self.is_mixed and self.happens("inf", 0.1) else ()
            self.backward(ranks, overflows=overflows)
        if joins_before_updating:
            hvd.join()
        stepping = [each for each in self.optimizers if not self.happens("skip", 0.15)]
        if len(self.trainers) == 1:
            stepping = self.optimizers[:1]
        for optimizer in stepping:
            self.update(optimizer)
        if stepping:
            self.scaler.update()

    def train(self, trainers, joins_before_updating=False):
        self.trainers = trainers
        if self.alone or self.team.rank in trainers:
            self.step(joins_before_updating)
        elif joins_before_updating:
            hvd.join()

    def train_alone(self):
        """One rank has two more steps' data. The others then go on from its state.

        It steps one optimizer, from new gradients: reducing one twice would shrink it.
        """
        self.log.append("one rank goes on alone")
        last = self.draw.randrange(self.team.size)
        for _ in range(2):
            self.model.zero_grad()
            self.train([last])
        self.model.zero_grad()
        if not self.is_plain:
            hvd.join()
        elif not self.alone:
            # In a round of up to three, the others' updates are none, or those of one they missed.
            self.updates = 0
            owners = [self.model, self.scaler, self.optimizers[0]]
            states = hvd.broadcast_object([x.state_dict() for x in owners], self.team.ranks[last])
            for each, state in zip(owners, states):
                each.load_state_dict(state)

    def run(self):
        for step in range(STEPS):
            self.draw = random.Random(f"{self.seed} step {step}")  # a rank may sit one out
            self.log.append("\nstep:")
            if self.happens("freeze or unfreeze", 0.2):
                parameter = self.draw.choice(self.weights)
                parameter.requires_grad_(not parameter.requires_grad)
            if step == self.join_at:
                self.train_alone()
            else:
                joins = self.happens("join", 0.05) and not (self.is_plain or self.sync_every)
                self.train(range(self.team.size), joins)
        return {**self.model.state_dict(), "scale": self.scaler.get_scale()}
