"""What the scripts for `--max-restarts` compute, and where they are killed.

The model has two layers, so that one gradient is reduced before the other exists. Each step has a
batch of its own. A file `die-PLACE-RANK-STEP` kills that rank there, once.
"""

import contextlib
import os
import signal
import time

import numpy as np

ROWS, WIDTH, RATE, MOMENTUM = 6, 3, 2.0**-6, 0.5
X = np.random.RandomState(0).normal(size=(ROWS, WIDTH))
FIRST = [np.random.RandomState(1).normal(size=shape) for shape in [(WIDTH, 2), (2, 1)]]


def batch(step, rank=0, size=1):
    x = X[rank::size] * np.cos(step)
    return x, x[:, :1] + np.sin(step) / 2


def alone(steps, passes=1, rate=lambda step: RATE):
    """The weights, and last the count of forward passes."""
    weights, velocities, sums = list(FIRST), [0, 0], [0, 0]
    for step in range(steps):
        (x, y), (w, v) = batch(step), weights
        error = 2 * (x @ w @ v - y) / ROWS
        sums = [sums[0] + x.T @ error @ v.T, sums[1] + (x @ w).T @ error]
        if (step + 1) % passes == 0:
            velocities = [MOMENTUM * a + rate(step) * b for a, b in zip(velocities, sums)]
            weights, sums = [a - b for a, b in zip(weights, velocities)], [0, 0]
    return flat([*weights, steps])


def in_rounds(steps, size, period):
    """Each rank takes plain steps on its own rows, and a round's end averages the weights."""
    weights = FIRST
    for start in range(0, steps, period):
        ends = []
        for rank in range(size):
            w, v = weights
            for step in range(start, min(start + period, steps)):
                x, y = batch(step, rank, size)
                error = 2 * (x @ w @ v - y) / len(x)
                w, v = w - RATE * x.T @ error @ v.T, v - RATE * (x @ w).T @ error
            ends.append((w, v))
        weights = [np.mean(each, axis=0) for each in zip(*ends)]
    return flat([*weights, steps])


def with_adasum(steps):
    """Two ranks take plain steps on their own rows, and combine each variable's two changes."""
    weights = FIRST
    for step in range(steps):
        (w, v), changes = weights, []
        for rank in range(2):
            x, y = batch(step, rank, 2)
            error = 2 * (x @ w @ v - y) / len(x)
            changes.append([RATE * x.T @ error @ v.T, RATE * (x @ w).T @ error])
        weights = [
            old - a - b + np.vdot(a, b) / 2 * (a / np.vdot(a, a) + b / np.vdot(b, b))
            for old, a, b in zip(weights, *changes)
        ]
    return flat([*weights, steps])


def flat(values):
    return np.concatenate([np.ravel(each) for each in values])


def maybe_die(place, step=0, before=lambda: None):
    with contextlib.suppress(FileNotFoundError):
        os.remove(f"die-{place}-{os.environ['HOROVOD_RANK']}-{int(step)}")
        before()
        time.sleep(0.2)  # so that the others are as far as they can get
        os.kill(os.getpid(), signal.SIGKILL)
