"""Checks collectives against NumPy, and prints what the busiest host has sent for each."""

import ctypes
import json
import sys

import numpy as np
from harness.arrays import Call, allreduce, barrier
from mpi4py import MPI

import hvd_tf as hvd
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import startup

COUNTER, LARGE = sys.argv[1], int(sys.argv[2])
counter = ctypes.CDLL(COUNTER)
counts = np.ctypeslib.as_array((ctypes.c_uint64 * 2 * 256 * 3).in_dll(counter, "counts"))
MPI.__file__ = COUNTER  # the engine looks MPI's functions up there
hvd.init()
ctypes.c_size_t.in_dll(counter, "counted_comm").value = startup._comms[0].handle
rank, size = hvd.rank(), hvd.size()
figures = {}


def values(of_rank, count):
    return np.resize(np.arange(251, dtype=np.float32), count) + of_rank


def total(count):
    return values(0, count) * size + size * (size - 1) // 2


def measure(name, kind, mine, expected):
    barrier()
    counts[:] = 0
    np.testing.assert_array_equal(Call(kind, [mine], root=size // 2).result()[0], expected)
    data, offers = counts[1:].sum(0), counts[0]
    sent = [np.count_nonzero(data[:, 0]), *data.sum(0), np.count_nonzero(offers[:, 0])]
    figures[name] = allreduce(np.array(sent, np.int64), op=hvd.Max).tolist()


def check_bits():
    """Neither the rank nor the size of the batch may change them."""
    for dtype, tolerance in [("float32", 1e-5), ("float16", 3e-3)]:
        inputs = np.random.default_rng(0).normal(size=(size, 37)).astype(dtype)
        alone = allreduce(inputs[rank], op=hvd.Average, pre=0.5, post=4)
        np.testing.assert_allclose(alone, 2 * inputs.astype(float).mean(0), atol=tolerance)
        repeated = allreduce(np.tile(inputs[rank], 2000), op=hvd.Average, pre=0.5, post=4)
        assert repeated.tobytes() == alone.tobytes() * 2000
        assert np.array_equal(allreduce(alone, op=hvd.Max), allreduce(alone, op=hvd.Min))
    assert allreduce(np.float16(60000), op=hvd.Average) == 60000  # a row's sum would overflow


def check_join():
    """The whole first row joins, and a part of the second."""
    active = range(size * 2 // 3, size)
    for count in [1, 50_000] if rank in active else []:
        summed = allreduce(values(rank, count), f"of {count}")
        np.testing.assert_array_equal(summed, sum(values(each, count) for each in active))
    if rank in active:
        mean = allreduce(np.float16(size), "mean", op=hvd.Average)
        np.testing.assert_allclose(mean, len(active), rtol=2e-3)
    Call(library.JOIN, [], answer=(library.c_int32 * 1)()).wait()


count = LARGE // 4 // size * size
share = count // size
measure("one float", library.ALLREDUCE, values(rank, 1), total(1))
measure("allreduce", library.ALLREDUCE, values(rank, count), total(count))
measure("broadcast", library.BROADCAST, values(rank, count), values(size // 2, count))
mine = np.split(total(count), size)[rank]
measure("reducescatter", library.REDUCESCATTER, values(rank, count), mine)
for name, each in ("allgather", share), ("small allgather", 1):
    everyones = np.concatenate([values(other, each) for other in range(size)])
    measure(name, library.ALLGATHER, values(rank, each), everyones)
check_bits()
check_join()
if rank == 0:
    print("figures:", json.dumps(figures))
