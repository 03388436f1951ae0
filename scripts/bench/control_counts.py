"""Counts what each host sends to agree on the order of ResNet-50's gradients, under mpirun."""

import ctypes
import random
import sys

import cases
import numpy as np
from harness import arrays

import hvd_tf as hvd
from hvd_tf._core.binding import library

STEPS = 20


def traffic() -> np.ndarray:
    counts = (ctypes.c_uint64 * 2)()
    library.engine().hvdtf_control_traffic(counts)
    return np.array(counts, np.float64)


def step(count: int) -> None:
    order = random.sample(range(count), count)
    calls = [arrays.start_allreduce(np.float32(i), f"gradient {i}") for i in order]
    sums = [call.result()[0] for call in calls]
    cases.require(sums == [i * hvd.size() for i in order], "counting")


def main(*names: str) -> None:
    hvd.init()
    figures = {}
    for name in names:
        count = len(cases.TABLE[name][0])
        step(count)
        before = traffic()
        for _ in range(STEPS):
            step(count)
        messages, sent = arrays.allreduce((traffic() - before) / STEPS, op=hvd.Max)
        figures.update({f"{name}: messages": messages, f"{name}: bytes": sent})
    cases.publish(figures, hvd.rank())


if __name__ == "__main__":
    main(*sys.argv[1:])
