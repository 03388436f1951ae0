"""A small model, its data, and one process's answer on the whole batch."""

import copy
import functools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import hvd_tf.torch as hvd

torch.set_num_threads(1)
ROWS = 8  # for each rank


@functools.lru_cache(maxsize=None)
def digits():
    data = load_digits()
    return torch.tensor(data.data / 16, dtype=torch.float32), torch.tensor(data.target)


def twins(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    return model, copy.deepcopy(model)


def batch(step, ranks):
    rows = [(step * hvd.size() + rank) * ROWS + i for rank in ranks for i in range(ROWS)]
    return [each[rows] for each in digits()]


def loss(model, step, ranks=None):
    """On this rank's share, or on that of the given ranks together."""
    images, labels = batch(step, [hvd.rank()] if ranks is None else ranks)
    return cross_entropy(model(images), labels)


def whole_loss(model, step):
    return loss(model, step, range(hvd.size()))


def train(model, optimizer, loss_of, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def assert_same_weights(model, twin, tolerance=1e-5):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def wrapped(model, **options):
    return hvd.DistributedOptimizer(sgd(model), model.named_parameters(), **options)
