"""Times a ``tf.function`` under mpirun. Usage: function_steps.py hvd_tf|each|PACK_BYTES CASE..."""

import json
import os
import socket
import sys
from typing import Any, Callable, List, Tuple

import cases
import numpy as np
import tensorflow as tf
from mpi4py import MPI

comm = MPI.COMM_WORLD
# What averages a list of tensors, and what runs a function that calls it.
Contender = Tuple[Callable[[List[Any]], List[Any]], Callable[[Any], Any]]


def ours() -> Contender:
    import hvd_tf as hvd

    hvd.init()
    return lambda values: [hvd.allreduce(value) for value in values], lambda body: body()


def mirrored(packing: str) -> Contender:
    with socket.create_server(("127.0.0.1", 0)) as server:
        ports = np.empty(comm.size, np.int64)
        comm.Allgather(np.array([server.getsockname()[1]]), ports)
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": comm.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def average(values: List[Any]) -> List[Any]:
        reduce = tf.distribute.get_replica_context().all_reduce
        if packing == "each":
            return [reduce("MEAN", value) for value in values]
        return reduce("MEAN", values, tf.distribute.experimental.CommunicationOptions(int(packing)))

    return average, strategy.run


def measure(contender: Contender, name: str) -> None:
    average, run = contender
    shapes, depth = cases.TABLE[name]
    variables = [tf.Variable(cases.pattern(s, i) + comm.rank) for i, s in enumerate(shapes)]

    def body() -> List[Any]:
        values = [tf.identity(variable) for variable in variables]
        for _ in range(depth):
            values = average(values)
        return values

    step = tf.function(lambda: run(body), autograph=False)
    cases.take_turns(name, step, comm)
    for index, output in enumerate(step()):
        expected = cases.pattern(shapes[index], index) + (comm.size - 1) / 2
        cases.require(np.array_equal(output, expected), name)


def main(who: str, *names: str) -> None:
    contender = ours() if who == "hvd_tf" else mirrored(who)
    for name in names:
        measure(contender, name)
    comm.Barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
