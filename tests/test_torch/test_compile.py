"""Training under torch.compile gives the weights that it gives without."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness.ranks import on
from torch._dynamo.utils import counters
from torch.nn.functional import cross_entropy

import hvd_tf.torch as hvd
from hvd_tf._core.training import sharding
from hvd_tf.torch import ddp
from test_torch import models
from test_torch.models import assert_same_weights, batch, sgd, train, twins, whole_loss
from test_torch.test_distributed.test_ddp import start

OPTIONS = {
    "plain": {},
    "sum": dict(op=hvd.Sum),
    "sharded": dict(sharded=True),
    "low_rank": dict(compression=hvd.Compression.low_rank(2)),
    "sync_every": dict(sync_every=2),
    "adasum": dict(op=hvd.Adasum),
}


class Compiler:
    """Counts graphs, since a test in which nothing was compiled shows nothing."""

    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        counters.clear()
        self._backend, self.graphs = torch._dynamo.lookup_backend(backend), 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return self._backend(graph, inputs)


class Model(torch.nn.Module):
    """Under DDP, only a `forward` from outside PyTorch is compiled."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.register_buffer("sent_at_each_step", torch.ones(1))

    def forward(self, x):
        return self.layers(x) * self.sent_at_each_step


def train_in_steps(model, optimizer, prepare=lambda step: step, scaler=None):
    def step(images, labels):
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels)
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()

    step = prepare(step)
    for number in range(4):
        step(*batch(number, [hvd.rank()]))


@on(2)
@pytest.mark.parametrize(
    "part, hook, backend",
    [
        ("model", None, "aot_eager"),
        ("step", "allreduce_hook", "aot_eager"),
        ("model", None, "inductor"),
    ],
)
def test_ddp(part, hook, backend):
    model, twin = twins()
    start()
    wrapped, compiler = torch.nn.parallel.DistributedDataParallel(Model(model)), Compiler(backend)
    if hook:
        wrapped.register_comm_hook(None, getattr(ddp, hook))
    if part == "model":
        train_in_steps(torch.compile(wrapped, backend=compiler), sgd(model))
    else:
        train_in_steps(wrapped, sgd(model), torch.compile(backend=compiler))
    train(twin, sgd(twin), whole_loss)
    assert_same_weights(model, twin)
    assert compiler.graphs


@on(2)
@pytest.mark.parametrize(
    "part, options",
    [
        *(("step", name) for name in OPTIONS),
        *(("update", name) for name in ("plain", "sharded", "low_rank", "sync_every")),
        ("autograd", "sum"),
        ("scaled step", "plain"),
    ],
)
def test_the_distributed_optimizer(part, options):
    model, twin = twins()
    compiler = Compiler()
    with mock.patch.object(sharding, "MIN_ELEMENTS", 10):
        train_in_steps(twin, models.wrapped(twin, **OPTIONS[options]))
        optimizer = models.wrapped(model, **OPTIONS[options])
        if part == "update":
            optimizer.step = torch.compile(optimizer.step, backend=compiler)
            train_in_steps(model, optimizer)
        else:
            scaler = torch.amp.GradScaler("cpu") if part == "scaled step" else None
            with torch._dynamo.config.patch(compiled_autograd=part == "autograd"):
                train_in_steps(model, optimizer, torch.compile(backend=compiler), scaler)
    assert_same_weights(model, twin)
    assert compiler.graphs or (part == "update" and options in ("sharded", "sync_every"))
    assert bool(counters["compiled_autograd"]["captures"]) == (part == "autograd")


@on(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("trainer", ["optimizer", "ddp"])
def test_compiled_autograd(trainer, backend):
    """Under it, DDP reduces with collectives that are part of the compiled graph."""
    (model, twin), compiler = twins(), Compiler(backend)
    with torch._dynamo.config.patch(compiled_autograd=True, optimize_ddp="python_reducer"):
        if trainer == "ddp":
            start()
            pair = torch.nn.parallel.DistributedDataParallel(Model(model)), sgd(model)
        else:
            pair = model, models.wrapped(model)
        train_in_steps(*pair, torch.compile(backend=compiler))
    train(twin, sgd(twin), whole_loss)
    assert_same_weights(model, twin)
    assert compiler.graphs and counters["compiled_autograd"]["captures"]


@on(2)
def test_collectives_in_a_compiled_function():
    start()
    compiler = Compiler()

    @torch.compile(backend=compiler)
    def function(x):
        mean = hvd.allreduce(x * 2) + 1
        total = hvd.synchronize(hvd.allreduce_async(x.detach() + 1, op=hvd.Sum)) * hvd.size()
        dist.all_reduce(total)
        return mean, total + 1

    for scale in (1.0, 3.0):
        x = torch.tensor([scale * hvd.rank()], requires_grad=True)
        mean, total = function(x)
        mean.backward()
        assert (mean.item(), total.item(), x.grad.item()) == (scale + 1, 4 * scale + 9, 2)
    assert compiler.graphs
