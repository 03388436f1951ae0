"""Broadcasts of parameters and of optimizer state."""

import inspect

import pytest
import torch
from harness.ranks import on
from torch import nn

import hvd_tf.torch as hvd
from test_torch.models import assert_same_weights

OPTIMIZERS = [
    name
    for name, value in vars(torch.optim).items()
    if inspect.isclass(value) and torch.optim.Optimizer in value.__mro__[1:]
]


@on(3, "2+1")
def test_broadcast_parameters():
    def model_of(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3).bfloat16())
        model[1].num_batches_tracked += rank
        model.register_buffer("mask", torch.rand(9) < 0.5)
        return model.to(memory_format=torch.channels_last)

    for method in ("state_dict", "parameters", "named_parameters"):
        model = model_of(hvd.rank())
        hvd.broadcast_parameters(getattr(model, method)(), root_rank=1)
        assert_same_weights(model, model_of(1), 0)
        assert model[1].num_batches_tracked == (1 if method == "state_dict" else hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match="extra"):
        hvd.broadcast_parameters({"extra" if hvd.rank() else "w": torch.ones(1)}, 0)


def assert_identical(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    else:
        assert actual == expected


@on(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_broadcast_optimizer_state(name):
    def make(rate):
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=name == "SparseAdam")
        return model, getattr(torch.optim, name)(model.parameters(), lr=rate)

    trained, saved = make(0.03)

    def closure():
        saved.zero_grad()
        value = trained(torch.tensor([1, 2])).pow(4).sum()
        value.backward()
        return value

    saved.step(closure)
    for wrap in (lambda optimizer: optimizer, hvd.DistributedOptimizer):
        model, optimizer = make(0.5)
        optimizer = wrap(optimizer)
        if hvd.rank() == 0:
            optimizer.load_state_dict(saved.state_dict())
        loaded = make(0.5)[1]
        loaded.load_state_dict(saved.state_dict())
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        assert_identical(optimizer.state_dict(), loaded.state_dict())
        assert optimizer.param_groups[0]["lr"] == 0.03 and model.weight.grad is None
        assert_same_weights(model, make(0.5)[0], 0)
