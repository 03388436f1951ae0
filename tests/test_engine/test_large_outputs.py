"""Large tensors are summed and copied by whole cache lines, wherever they start and end."""

import numpy as np
import pytest
from harness.arrays import Call
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._core.binding import library

pytestmark = pytest.mark.legs("latest")

# The first stays in the cache, and the second is streamed past it.
COUNTS = [40_003, 2**20 + 7]
# In bytes past a cache line. PyTorch's frombuffer can start a tensor at any.
OFFSETS = [0, 1, 4, 60]


def placed_at(offset):
    class Placed(Call):
        @staticmethod
        def empty(shape, dtype):
            size = int(np.prod(shape)) * dtype.itemsize
            memory = np.full(size + 128, 255, np.uint8)
            start = -memory.ctypes.data % 64 + offset
            return memory[start : start + size].view(dtype).reshape(shape)

    return Placed


def everyones(count):
    """From denormals upward, so that any other rounding shows."""
    scales = 10.0 ** (np.arange(count) % 50 - 44)
    return [
        (np.random.default_rng(rank).normal(size=count) * scales).astype(np.float32)
        for rank in range(hvd.size())
    ]


def result(kind, array, offset, **options):
    call = placed_at(offset)
    mine = call.empty(array.shape, array.dtype)
    mine[:] = array
    return call(kind, [mine], **options).result()[0].tobytes()


@on(2, 3)
def test_sums_have_numpys_bits_at_any_address():
    for count in COUNTS:
        arrays = everyones(count)
        mine, total = arrays[hvd.rank()], sum(arrays[1:], arrays[0])
        mean = total * np.float32(1.1) / np.float32(hvd.size())
        for options, whole in [({}, total), ({"op": hvd.Average, "post": 1.1}, mean)]:
            share = np.array_split(whole, hvd.size())[hvd.rank()]
            for offset in OFFSETS:
                for kind, in_place, expected in [
                    (library.ALLREDUCE, False, whole),
                    (library.ALLREDUCE, True, whole),
                    (library.REDUCESCATTER, False, share),
                ]:
                    actual = result(kind, mine, offset, in_place=in_place, **options)
                    is_same = actual == expected.tobytes()
                    assert is_same, (count, options, offset, kind, in_place)


@on(2, 3)
def test_copies_are_whole_at_any_address():
    arrays = everyones(COUNTS[-1] * hvd.size())
    blocks = np.concatenate([np.split(each, hvd.size())[hvd.rank()] for each in arrays])
    for offset in OFFSETS:
        for kind, options, expected in [
            (library.BROADCAST, {"root": 1}, arrays[1]),
            (library.ALLTOALL, {"splits": COUNTS[-1:] * hvd.size()}, blocks),
        ]:
            is_same = result(kind, arrays[hvd.rank()], offset, **options) == expected.tobytes()
            assert is_same, (offset, kind)
