"""Times a job that may be elastic, and so has no MPI. Usage: elastic_steps.py CASE..."""

import sys
from typing import Any

import cases
import numpy as np
from harness.arrays import Call

import hvd_tf as hvd
from hvd_tf._core.binding import library


class Comm:
    """What the benchmarks use of an mpi4py communicator."""

    def __init__(self) -> None:
        self.rank, self.size = hvd.rank(), hvd.size()

    def Bcast(self, array: np.ndarray) -> None:
        array[:] = hvd.broadcast_object(array)


def allreduces(name: str, comm: Comm) -> None:
    shapes, depth = cases.TABLE[name]
    inputs = [cases.pattern(shape, i) + comm.rank for i, shape in enumerate(shapes)]
    outputs = list(map(np.zeros_like, inputs))

    def step() -> None:
        for _ in range(depth):
            calls = [
                Call(library.ALLREDUCE, [x], op=hvd.Average, outputs=[y])
                for x, y in zip(inputs, outputs)
            ]
            for call in calls:
                call.wait()

    cases.take_turns(name, step, comm)
    for index, output in enumerate(outputs):
        expected = cases.pattern(output.shape, index) + (comm.size - 1) / 2
        cases.require(np.array_equal(output, expected), name)


def training(comm: Any) -> None:
    import torch
    import torch_steps

    torch.set_num_threads(1)
    torch_steps.training("hvd_tf", comm)


if __name__ == "__main__":
    hvd.init()
    comm = Comm()
    for name in sys.argv[1:]:
        training(comm) if name == cases.TRAINING else allreduces(name, comm)
