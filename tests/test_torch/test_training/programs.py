"""Generates whole training programs from a seed, and runs them on a rank or in one process."""

import contextlib
import io
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvd_tf.torch as hvd
from test_torch.models import digits

WIDTH, BLOCKS, STEPS = 9, 4, 8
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

    def loss(self, draw, dtype, fails):
        first = draw.randrange(1000)
        images, labels = (each[first : first + 4] for each in digits())
        x = images[:, 18 : 18 + WIDTH].double().requires_grad_()
        if draw.random() < 0.5:
            x = x + self.table(labels)
        for position in range(draw.randint(1, 4)):
            block = draw.choice(self.blocks)

            def apply(x, block=block):
                return (x.to(dtype) @ block.weight.to(dtype) + block.bias.to(dtype)).tanh().double()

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
    """Draws every choice from the seed. With `alone`, one process takes all ranks' batches."""

    def __init__(self, seed, alone, sharded=False):
        self.seed, self.alone, self.draw = seed, alone, random.Random(seed)
        self.ranks = range(hvd.size()) if alone else [hvd.rank()]
        self.log = []
        draw = self.draw
        self.is_sparse, self.is_mixed = draw.random() < 0.3, draw.random() < 0.3
        self.kinds = draw.choices(OPTIMIZERS[: 2 if self.is_sparse else None], k=draw.randint(1, 3))
        self.options = dict(
            op=draw.choice([hvd.Average, hvd.Average, hvd.Sum]),
            backward_passes_per_step=draw.choice([1, 1, 2, 3]),
            groups=draw.choice([None, None, 1, 2]),
            sparse_as_dense=draw.random() < 0.5,
            sharded=sharded,
        )
        self.has_names = draw.random() < 0.5
        self.scaler = torch.amp.GradScaler("cpu", 2.0**17, growth_interval=2, enabled=self.is_mixed)
        self.scaler.scale(torch.ones(()))
        self.build()

    def build(self):
        torch.manual_seed(self.seed)
        self.model = model = Model(self.is_sparse, len(self.kinds))
        self.weights = [*model.table.parameters(), *model.blocks.parameters()]
        if self.alone and self.options["op"] == hvd.Average:
            for parameter in model.parameters():
                parameter.register_hook(lambda grad: grad / hvd.size())
        draw = random.Random(f"{self.seed} owners")
        # A parameter may belong to no optimizer, or to several.
        share = 0.9 / len(self.kinds) ** 0.7
        self.optimizers = []
        for (kind, settings), anchor in zip(self.kinds, model.anchors):
            optimizer = kind(
                [*(p for p in self.weights if draw.random() < share), anchor], **settings
            )
            if not self.alone:
                names = model.named_parameters() if self.has_names else None
                optimizer = hvd.DistributedOptimizer(optimizer, names, **self.options)
            self.optimizers.append(optimizer)

    def happens(self, event, chance):
        result = self.draw.random() < chance
        self.log += [event] * result
        return result

    def some_ranks(self):
        return self.draw.sample(range(hvd.size()), self.draw.randint(1, hvd.size()))

    def zero_grad(self, set_to_none, by_model):
        for each in [self.model] if by_model else self.optimizers:
            each.zero_grad(set_to_none)

    def backward(self, ranks, fails=False, overflows=()):
        batch = self.draw.random()
        for rank in sorted(set(ranks) & set(self.ranks)):
            draw = random.Random(f"{batch} {rank}")
            loss = self.model.loss(draw, torch.half if self.is_mixed else torch.double, fails)
            loss = loss + sum(self.model.anchors).square().sum() * draw.random()
            with contextlib.suppress(BadBatch):
                self.scaler.scale(loss * (torch.inf if rank in overflows else 1)).backward()

    def resume(self, ranks):
        """These ranks build everything again, from a checkpoint."""
        self.model.zero_grad()
        if not self.alone and hvd.rank() in ranks:
            file, frozen = io.BytesIO(), [not p.requires_grad for p in self.weights]
            torch.save([x.state_dict() for x in [self.model, *self.optimizers]], file)
            self.build()
            states = torch.load(io.BytesIO(file.getvalue()))
            for each, state in zip([self.model, *self.optimizers], states):
                each.load_state_dict(state)
            for parameter, is_frozen in zip(self.weights, frozen):
                parameter.requires_grad_(not is_frozen)

    def update(self, optimizer):
        weights = optimizer.param_groups[0]["params"]
        skip = contextlib.nullcontext
        if self.happens("clip", 0.3):
            if not (self.alone or self.is_mixed):
                optimizer.synchronize()
                skip = optimizer.skip_synchronize
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([p for p in weights if p is not self.model.table.weight], 0.2)
        elif not self.is_mixed and self.happens("closure", 0.2):
            ranks = self.some_ranks()
            return optimizer.step(lambda: self.backward(ranks))
        with skip():
            self.scaler.step(optimizer)

    def step(self):
        draw, everyone = self.draw, range(hvd.size())
        self.log.append("\nstep:")
        if self.happens("resume", 0.1):
            self.resume(self.some_ranks())
        if self.happens("freeze or unfreeze", 0.2):
            parameter = draw.choice(self.weights)
            parameter.requires_grad_(not parameter.requires_grad)
        if self.happens("some ranks drop a batch", 0.2):
            self.model.zero_grad()
            ranks, by_model = self.some_ranks(), draw.random() < 0.5
            self.backward(ranks, fails=draw.random() < 0.5)
            if self.alone or hvd.rank() in ranks:
                self.zero_grad(True, by_model)
        elif not self.happens("keep the gradients", 0.15):
            self.zero_grad(draw.random() < 0.7, draw.random() < 0.5)
        passes = self.options["backward_passes_per_step"]
        for _ in range(draw.randint(1, 4) if self.happens("other passes", 0.2) else passes):
            ranks = self.some_ranks() if self.happens("idle ranks", 0.2) else everyone
            overflows = self.some_ranks() if self.is_mixed and self.happens("inf", 0.1) else ()
            self.backward(ranks, overflows=overflows)
        if self.happens("join", 0.05) and not self.alone:
            hvd.join()
        stepping = [each for each in self.optimizers if not self.happens("skip", 0.15)]
        for optimizer in stepping:
            self.update(optimizer)
        if stepping:
            self.scaler.update()

    def run(self):
        for _ in range(STEPS):
            self.step()
        return {**self.model.state_dict(), "scale": self.scaler.get_scale()}
