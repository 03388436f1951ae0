"""Every collective, message and dtype on a real GPU or on the doubles, against NumPy."""

import argparse
import collections
import ctypes
import functools
import itertools
import random

import numpy as np
import soak
from harness import reference, shares
from harness.arrays import Call
from harness.device import DeviceCall, to_device, to_host

import hvd_tf as hvd
from hvd_tf._core.binding.library import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    ANY_SOURCE,
    BROADCAST,
    JOIN,
    RECV,
    REDUCESCATTER,
    SEND,
)

LARGE_BYTES = 2**21 + 48  # goes to NCCL in place
HUGE_COUNT = 17 * 2**20  # as halves, overflows the packing buffer


def everyones(shape_of_rank, dtype):
    return [reference.values(1, rank, shape_of_rank(rank), dtype) for rank in range(hvd.size())]


def own(array):
    return np.array_split(array, hvd.size())[hvd.rank()]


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
    if dtype in reference.INTEGERS:  # NCCL has no such reduction
        check(ALLREDUCE, inputs[:3], np.bitwise_xor.reduce, op=hvd.BitwiseXor)
    check(BROADCAST, inputs, lambda arrays: arrays[-1], root=hvd.size() - 1)
    ragged = [everyones(lambda rank, count=count: (rank + 1, count), dtype) for count in counts]
    check(ALLGATHER, ragged + inputs, np.concatenate)

    size = hvd.size()

    blocks = [everyones(lambda _: (size, large), dtype)]
    check(ALLTOALL, blocks, lambda arrays: np.concatenate([*map(own, arrays)]), splits=[1] * size)
    if dtype != "bool":
        check(
            REDUCESCATTER, inputs + blocks, lambda arrays: own(reference.reduced(arrays, hvd.Sum))
        )


def assert_adasum(output, arrays, scale=1):
    expected = reference.adasum([reference.widened(x).astype(np.float64) for x in arrays]) * scale
    error = {2: 2**-8, 4: 1e-5, 8: 1e-12}[output.dtype.itemsize]
    np.testing.assert_allclose(reference.widened(output), expected, error, error)


def check_adasum(dtypes, counts=(1, 0, 5003, LARGE_BYTES // 2)):
    def correlated(count, dtype):
        common = reference.values(2, 0, (count,), "float32")
        own_parts = everyones(lambda _: (count,), "float32")
        return [reference.narrowed(common * (1 - r) + x, dtype) for r, x in enumerate(own_parts)]

    inputs = [correlated(count, dtype) for dtype in dtypes for count in counts]
    # The first two all but cancel, so a weighted sum of the inputs would lose most of its digits.
    first, second, *others = correlated(100, "float32") * 2
    inputs.append([first, second * 2**-18 - first, *others][: hvd.size()])
    mine = [to_device(arrays[hvd.rank()], i % 2 == 0) for i, arrays in enumerate(inputs)]
    outputs = DeviceCall(ALLREDUCE, mine, op=hvd.Adasum, pre=0.25, post=2).result()
    for output, arrays in zip(outputs, inputs):
        assert_adasum(to_host(output), arrays, 0.5)


def check_process_sets(rounds=10):
    """Sets that overlap in a ring, and messages both ways round it. Each rank has its own order."""
    size, rank = hvd.size(), hvd.rank()
    pairs = {(*sorted([first, (first + 1) % size]),) for first in range(size)}
    members = [(size - 1,), *(sorted(pairs) if size > 2 else [])]
    sets = [hvd.add_process_set(ranks) for ranks in members]
    arrays = everyones(lambda _: (5003,), "float32")
    # The kind, its options, and the ranks whose arrays it sums.
    work = [(ALLREDUCE, {}, range(size))]
    work += [(ALLREDUCE, {"process_set": s.process_set_id}, s.ranks) for s in sets if s.included()]
    for peer in (rank - 1) % size, (rank + 1) % size:
        work += [(SEND, {"root": peer}, []), (RECV, {"root": peer}, [peer])]
    draw = random.Random(rank)
    for _ in range(rounds):
        calls = [
            (DeviceCall(kind, [to_device(arrays[rank])], **options), ranks)
            for kind, options, ranks in draw.sample(work * 3, len(work) * 3)
        ]
        for call, ranks in calls:
            (output,) = call.result()
            if ranks:
                reference.assert_matches(to_host(output), sum(arrays[r] for r in ranks))
    for each in sets:
        hvd.remove_process_set(each)


def check_messages(dtypes):
    """Every rank sends to every rank first, and then receives by name, last first, from any."""
    size, rank = hvd.size(), hvd.rank()
    forms = [(dtype, 5003) for dtype in dtypes] + [("uint8", n) for n in (0, 1, LARGE_BYTES)]
    named = [
        (f"{n} of {dtype}", everyones(lambda _, n=n: (n,), dtype), dest)
        for dtype, n in forms
        for dest in range(size)
    ]
    sends = [
        DeviceCall(SEND, [to_device(arrays[rank], dest % 2 == 0)], name, root=dest)
        for name, arrays, dest in named
    ]
    sources = collections.defaultdict(set)
    for name, arrays, _ in reversed(named):
        call = DeviceCall(RECV, [to_device(arrays[rank])], name, root=ANY_SOURCE)
        reference.assert_matches(to_host(call.result()[0]), arrays[call.receipt[0]])
        sources[name].add(call.receipt[0])
    assert all(len(each) == size for each in sources.values()), sources
    for call in sends:
        call.result()


def check_join():
    """Rank 0 has joined."""
    for count in [5003, LARGE_BYTES] if hvd.rank() else []:
        arrays = everyones(lambda _, count=count: (count,), "float32")

        def run(kind, arrays=arrays, **options):
            return to_host(DeviceCall(kind, [to_device(arrays[hvd.rank()])], **options).result()[0])

        for op in (hvd.Sum, hvd.Min):
            reference.assert_matches(run(ALLREDUCE, op=op), reference.reduced(arrays[1:], op))
        reference.assert_matches(run(ALLGATHER), np.concatenate(arrays[1:]))
        assert_adasum(run(ALLREDUCE, op=hvd.Adasum), [arrays[0] * 0, *arrays[1:]])
    Call(JOIN, [], answer=(ctypes.c_int32 * 1)()).result()


def check_shares(dtypes):
    for dtype in dtypes:
        shares.check(dtype, DeviceCall, to_device, to_host)


def check_extreme_halves():
    """Their sum would overflow, and their parts of the average would round to zero."""
    for value in 60_000, 1.8e-7:
        inputs = [[np.full(n, value, np.float16)] * hvd.size() for n in (7, LARGE_BYTES)]
        check(ALLREDUCE, inputs, lambda arrays: arrays[0], op=hvd.Average)
        check(REDUCESCATTER, inputs, lambda arrays: own(arrays[0]), op=hvd.Average)


def check_scaling(dtype, wire, counts):
    def meaning(arrays):
        return reference.narrowed(sum(map(reference.widened, arrays)) * 1.5, dtype)

    inputs = [everyones(lambda _, count=count: (count,), dtype) for count in counts]
    check(ALLREDUCE, inputs, meaning, pre=0.5, post=3, wire=wire)
    check(REDUCESCATTER, inputs, lambda arrays: own(meaning(arrays)), pre=0.5, post=3, wire=wire)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=200, help="how many random collectives")
    parser.add_argument("--dtypes", nargs="*", default=reference.DTYPES)
    parser.add_argument("--small", action="store_true", help="never fill the packing buffer")
    arguments = parser.parse_args()
    hvd.init(process_sets="dynamic")
    if hvd.size() > 1:
        check_join()  # before the ranks have connected
    check_messages(arguments.dtypes)
    floats = [dtype for dtype in arguments.dtypes if dtype in reference.FLOATS]
    check_adasum(floats)
    if hvd.size() > 1:
        check_process_sets()
        check_join()
    for dtype in arguments.dtypes:
        check_dtype(dtype)
    for dtype, wire in itertools.product(floats, ["", "float16", "bfloat16"]):
        check_scaling(dtype, wire, [7, 40_001, 40_000, LARGE_BYTES // 2])
    check_scaling("float32", "", [3] * 400)
    check_extreme_halves()
    check_shares(floats[:1])
    if not arguments.small:
        check_scaling("float32", "float16", [5, HUGE_COUNT])
        check_adasum(["float64"], [HUGE_COUNT // 5])
    soak.work("gpu", arguments.random, (DeviceCall, to_device, to_host))
    if hvd.rank() == 0:
        print("every value is right")
