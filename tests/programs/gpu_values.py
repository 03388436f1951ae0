"""Every collective and dtype on the GPU, against NumPy. Runs on a real one or on the doubles."""

import argparse
import ctypes
import functools
import itertools

import numpy as np
import soak
from harness import reference
from harness.arrays import Call
from harness.device import DeviceCall, to_device, to_host

import hvd_tf as hvd
from hvd_tf._core.binding.library import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    JOIN,
    REDUCESCATTER,
)

LARGE_BYTES = 2**21 + 48  # goes to NCCL in place
HUGE_COUNT = 17 * 2**20  # as halves, overflows the packing buffer


def everyones(shape_of_rank, dtype):
    return [reference.values(1, rank, shape_of_rank(rank), dtype) for rank in range(hvd.size())]


def check(kind, inputs, meaning, is_quotient=False, **options):
    """One grouped call. Every other tensor starts off the alignment that vector loads need."""
    mine = [to_device(arrays[hvd.rank()], i % 2 == 0) for i, arrays in enumerate(inputs)]
    for output, arrays in zip(DeviceCall(kind, mine, **options).result(), inputs):
        reference.assert_matches(to_host(output), meaning(arrays), is_quotient)


def check_dtype(dtype):
    large = LARGE_BYTES // reference.values(0, 0, (1,), dtype).nbytes
    counts = [1, 0, 5003, 16_385, large]
    inputs = [everyones(lambda _, count=count: (count,), dtype) for count in counts]
    for op in reference.reductions_for(dtype):
        meaning = functools.partial(reference.reduced, op=op)
        check(ALLREDUCE, inputs, meaning, op == hvd.Average, op=op)
    check(BROADCAST, inputs, lambda arrays: arrays[-1], root=hvd.size() - 1)
    ragged = [everyones(lambda rank, count=count: (rank + 1, count), dtype) for count in counts]
    check(ALLGATHER, ragged, np.concatenate)

    size = hvd.size()

    def own(array):
        return np.array_split(array, size)[hvd.rank()]

    blocks = [everyones(lambda _: (size, large), dtype)]
    check(ALLTOALL, blocks, lambda arrays: np.concatenate([*map(own, arrays)]), splits=[1] * size)
    if dtype != "bool":
        check(REDUCESCATTER, inputs, lambda arrays: own(reference.reduced(arrays, hvd.Sum)))


def check_adasum_sets_and_join():
    size, rank = hvd.size(), hvd.rank()
    arrays = everyones(lambda _: (5003,), "float32")

    def reduce(**options):
        return to_host(DeviceCall(ALLREDUCE, [to_device(arrays[rank])], **options).result()[0])

    np.testing.assert_allclose(reduce(op=hvd.Adasum), reference.adasum(arrays), atol=1e-5)
    if size == 1:
        return
    others = hvd.add_process_set(range(1, size))
    if rank > 0:
        reference.assert_matches(reduce(process_set=others.process_set_id), sum(arrays[1:]))
        reference.assert_matches(reduce(op=hvd.Min), reference.reduced(arrays[1:], hvd.Min))
    Call(JOIN, [], answer=(ctypes.c_int32 * 1)()).result()


def check_scaling(dtype, wire, counts):
    def meaning(arrays):
        return reference.narrowed(sum(map(reference.widened, arrays)) * 1.5, dtype)

    inputs = [everyones(lambda _, count=count: (count,), dtype) for count in counts]
    check(ALLREDUCE, inputs, meaning, pre=0.5, post=3, wire=wire)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=200, help="how many random collectives")
    parser.add_argument("--dtypes", nargs="*", default=reference.DTYPES)
    arguments = parser.parse_args()
    hvd.init(process_sets="dynamic")
    check_adasum_sets_and_join()
    for dtype in arguments.dtypes:
        check_dtype(dtype)
    for dtype, wire in itertools.product(reference.FLOATS, ["", "float16", "bfloat16"]):
        check_scaling(dtype, wire, [7, 40_001, 40_000, LARGE_BYTES // 2])
    check_scaling("float32", "", [3] * 400)
    check_scaling("float32", "float16", [5, HUGE_COUNT])
    on_device = functools.partial(soak.Case, call=DeviceCall, to_device=to_device, to_host=to_host)
    soak.work("gpu", arguments.random, on_device)
    if hvd.rank() == 0:
        print("every value is right")
