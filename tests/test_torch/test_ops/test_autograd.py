"""The collectives' gradients, against one process."""

import numpy as np
import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_ops.tensors import everyones

MEANINGS = {
    "mean": (hvd.allreduce, lambda xs, r: xs.mean(0), 1),
    "sum": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=3),
        lambda xs, r: xs.sum(0) * 6,
        1,
    ),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max), lambda xs, r: xs.amax(0), 1),
    "min": (lambda x: hvd.allreduce(x, op=hvd.Min), lambda xs, r: xs.amin(0), 1),
    "product": (lambda x: hvd.allreduce(x, op=hvd.Product), lambda xs, r: xs.prod(0), 1),
    "alltoall": (hvd.alltoall, lambda xs, r: xs[:, 2 * r : 2 * r + 2].flatten(0, 1), 1),
    # These have Horovod's factors.
    "allgather": (hvd.allgather, lambda xs, r: xs.flatten(0, 1), 1 / 3),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs, r: xs[1], 1 / 3),
    "scattered mean": (hvd.reducescatter, lambda xs, r: xs.mean(0).chunk(3)[r], 3),
    "scattered sum": (
        lambda x: hvd.reducescatter(x, op=hvd.Sum),
        lambda xs, r: xs.sum(0).chunk(3)[r],
        3,
    ),
}


@on(3)
@pytest.mark.parametrize("kind", MEANINGS)
def test_gradients(kind):
    collective, meaning, factor = MEANINGS[kind]
    xs = torch.tensor(np.stack(everyones((6, 5), "float64")), requires_grad=True)
    for loss in [lambda y, rank: y.sum(), lambda y, rank: ((y + rank) ** 2).sum()]:
        (expected,) = torch.autograd.grad(sum(loss(meaning(xs, r), r) for r in range(3)), xs)
        x = xs[hvd.rank()].detach().requires_grad_()
        loss(collective(x), hvd.rank()).backward()
        torch.testing.assert_close(x.grad, expected[hvd.rank()] * factor)


@on(3)
@pytest.mark.parametrize("kind", ["mean", "max", "allgather", "scattered mean"])
def test_backward_on_each_output_of_a_group_in_turn(kind):
    grouped = {
        "mean": hvd.grouped_allreduce,
        "max": lambda xs: hvd.grouped_allreduce(xs, op=hvd.Max),
        "allgather": hvd.grouped_allgather,
        "scattered mean": hvd.grouped_reducescatter,
    }[kind]
    _, meaning, factor = MEANINGS[kind]
    xs = torch.tensor(np.stack(everyones((6, 5), "float64")), requires_grad=True)
    (expected,) = torch.autograd.grad(sum(meaning(xs, r).sum() for r in range(3)), xs)
    inputs = [xs[hvd.rank()].detach().requires_grad_() for _ in range(2)]
    for weight, output in enumerate(grouped(inputs), 1):
        (output.sum() * weight).backward()
    for weight, x in enumerate(inputs, 1):
        torch.testing.assert_close(x.grad, expected[hvd.rank()] * factor * weight)
