"""A small task for `low_rank` and `sync_every`, and what NumPy makes of it in one process.

The loss is `sum(sin(weight * batch))` over all weights, and the rule is SGD with momentum.
"""

import numpy as np

import hvd_tf as hvd
from hvd_tf._core.training.low_rank import first_guess

RATE, MOMENTUM, RANK = 0.05, 0.5, 2
SHAPES = {"kernel": (24, 16), "filters": (2, 2, 6, 20), "thin": (40, 3), "bias": (16,)}
MATRICES = {"kernel": (24, 16), "filters": (24, 20)}  # the others travel whole
# A rank of compression or None, and `sync_every`.
CASES = [(RANK, 1), (None, 3), (RANK, 3)]


def options(module, rank, sync_every):
    compression = module.Compression.low_rank(rank) if rank else module.Compression.none
    return dict(compression=compression, sync_every=sync_every)


def start():
    numbers = np.random.RandomState(0)
    return {name: np.float32(numbers.normal(0, 0.3, shape)) for name, shape in SHAPES.items()}


def batch(step, member):
    """Mostly the same in each step, as real gradients are. Otherwise rounding would grow fast."""
    usual, own = np.random.RandomState(1), np.random.RandomState([step, member])
    found = {}
    for name, shape in SHAPES.items():
        rows, columns = MATRICES.get(name, (1, int(np.prod(shape))))
        factors = usual.normal(size=(rows, RANK)) @ usual.normal(size=(RANK, columns))
        found[name] = np.float32(0.5 * factors.reshape(shape) + own.normal(0, 0.3, shape))
    return found


class PowerSgd:
    """By linearity, one process needs only the mean of the ranks' errors."""

    def __init__(self, rank):
        self.rank, self.errors, self.guesses = rank, {}, {}

    def __call__(self, name, mean):
        if not self.rank or name not in MATRICES:
            return mean
        matrix = mean.reshape(MATRICES[name]) + self.errors.get(name, 0)
        guess = self.guesses.get(name, first_guess(matrix.shape[1], self.rank))
        basis = np.linalg.qr(matrix @ guess)[0]
        self.guesses[name] = matrix.T @ basis
        sent = basis @ basis.T @ matrix
        self.errors[name] = matrix - sent
        return sent.reshape(mean.shape)


def expected(steps, rank=None, sync_every=1, size=None, ends=()):
    """The weights after these steps and a join. A round also ends after each step in `ends`."""
    members, compress, anchors = range(size or hvd.size()), PowerSgd(rank), {}
    weights = {name: np.float64([x] * len(members)) for name, x in start().items()}
    speeds, updates = dict.fromkeys(weights, 0), 0
    for step in steps:
        updates += 1
        for name, own in weights.items():
            inputs = np.float64([batch(step, member)[name] for member in members])
            grads = inputs * np.cos(own * inputs)
            grads = grads if sync_every > 1 else compress(name, grads.mean(0))
            speeds[name] = MOMENTUM * speeds[name] + grads
            own -= RATE * speeds[name]
        if sync_every > 1 and (updates == sync_every or step in (*ends, steps[-1])):
            updates = 0
            for name, own in weights.items():
                mean, anchor = own.mean(0), anchors.get(name)
                own[:] = mean if anchor is None else anchor + compress(name, mean - anchor)
                anchors[name] = own[0].copy()
    return {name: own[0] for name, own in weights.items()}


def assert_right(actual, wanted, tolerance=2e-4):
    """Also that the ranks agree to the bit."""
    for name in SHAPES:
        np.testing.assert_allclose(actual[name], wanted[name], 0, tolerance, False, name)
    everyones = hvd.allgather_object([np.asarray(actual[name]).tobytes() for name in SHAPES])
    assert all(each == everyones[0] for each in everyones)


def bytes_sent():
    """By this host, once every rank has come here."""
    hvd.allgather_object(None)
    with open("/proc/self/net/dev") as table:
        return sum(int(line.split()[9]) for line in table if line.split()[0] == "eth0:")
