"""A small regression. Each step has one batch, which the ranks, and then the passes, divide."""

import numpy as np
from numpy.testing import assert_allclose

import hvd_tf as hvd

STEPS = 10  # the replica check follows the 8th
HALVES = range(STEPS // 2), range(STEPS // 2, STEPS)
BATCH = 8
WIDTHS = (64, 32, 2)  # the first kernel is large enough to be sharded
_random = np.random.RandomState(0)
INPUTS = _random.normal(size=(STEPS, BATCH, WIDTHS[0])).astype(np.float32)
TARGETS = _random.normal(size=(STEPS, BATCH, WIDTHS[2])).astype(np.float32)


def initial_weights(seed):
    """The kernels of the two layers."""
    random = np.random.RandomState(seed)
    return [random.normal(0, 0.1, shape).astype(np.float32) for shape in zip(WIDTHS, WIDTHS[1:])]


def whole_batches(steps=range(STEPS)):
    return [(INPUTS[step], TARGETS[step]) for step in steps]


def own_batches(steps=range(STEPS), passes=1):
    rows = slice(hvd.rank(), None, hvd.size())
    return [
        (inputs[rows][each::passes], targets[rows][each::passes])
        for inputs, targets in whole_batches(steps)
        for each in range(passes)
    ]


def batches_with_a_join():
    """Rank 0 stops after half of the steps. Inputs of zero give its rows no gradient."""
    mask = (np.arange(BATCH) % 2).astype(np.float32)[:, None]
    late = [(inputs * mask, targets) for inputs, targets in whole_batches(HALVES[1])]
    return whole_batches(HALVES[0]) + late


def assert_same(weights, expected):
    assert len(weights) == len(expected) == 2
    for actual, wanted, initial in zip(weights, expected, initial_weights(0)):
        assert np.abs(wanted - initial).max() > 1e-2, "one process did not train"
        assert_allclose(actual, wanted, rtol=0, atol=1e-5, equal_nan=False)


TABLE = np.random.RandomState(0).normal(size=(9, 2)).astype(np.float32)
IDS = np.random.RandomState(1).randint(len(TABLE), size=(4, 6))  # four batches
