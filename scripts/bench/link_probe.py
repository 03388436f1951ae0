"""Times each collective at 64 MiB, and plain TCP between the first two hosts, under mpirun."""

import socket
import time

import cases
import numpy as np
from harness.hosts import SUBNET
from mpi4py import MPI

import hvd_tf as hvd
from hvd_tf import _bench

PORT = 5201
BYTES = 64 * 2**20


def tcp_seconds() -> float:
    """For the second half of a transfer, which leaves TCP's slow start out."""
    if hvd.rank() != 0:
        hvd.allgather_object(None)
        if hvd.rank() == 1:
            with socket.create_connection((f"{SUBNET}.1", PORT)) as sender:
                sender.sendall(bytes(2 * BYTES))
        return 0
    with socket.socket() as server:
        server.bind((f"{SUBNET}.1", PORT))
        server.listen()
        hvd.allgather_object(None)
        with server.accept()[0] as receiver:
            buffer = bytearray(BYTES)
            receiver.recv_into(buffer, BYTES, socket.MSG_WAITALL)
            start = time.perf_counter()
            cases.require(receiver.recv_into(buffer, BYTES, socket.MSG_WAITALL) == BYTES, "TCP")
            return time.perf_counter() - start


def measure(name: str) -> None:
    kind = _bench.COLLECTIVES[name].kind
    source, expected = _bench._operands(kind, BYTES // 4)
    output = np.zeros_like(expected)

    def step() -> None:
        _bench._run(kind, source, output)
        MPI.COMM_WORLD.Barrier()  # a broadcast's root is done before the others

    cases.take_turns(name, step, MPI.COMM_WORLD)
    cases.require(np.array_equal(output, expected), name)


def main() -> None:
    hvd.init()
    cases.publish({"plain TCP": tcp_seconds() * 1000}, hvd.rank())
    for name in _bench.COLLECTIVES:
        measure(name)


if __name__ == "__main__":
    main()
