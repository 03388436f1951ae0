"""The sharded optimizer's collectives against NumPy, for arrays on the CPU or on the GPU."""

import ctypes

import numpy as np

import hvd_tf as hvd
from harness import reference
from harness.arrays import Call
from hvd_tf._core.binding import library
from hvd_tf._core.training.sharding import own_share

# Empty, with empty shares, uneven, even at up to four ranks, and large.
COUNTS = [0, 1, 65, 5003, 768 * 10, 768 * 2**11, 2**20 + 7]


def share_of(count):
    return own_share(count, hvd.global_process_set)


def check(dtype, call=Call, to_device=np.copy, to_host=np.asarray):
    inputs = [[reference.values(3, r, [n], dtype) for r in range(hvd.size())] for n in COUNTS]
    for op, wire in [(hvd.Average, ""), (hvd.Sum, "float16")]:
        mine = [to_device(arrays[hvd.rank()]) for arrays in inputs]
        outputs = [call.empty(x[0][share_of(len(x[0]))].shape, x[0].dtype) for x in inputs]
        call(library.REDUCE_SHARES, mine, op=op, wire=wire, outputs=outputs).result()
        for output, arrays in zip(outputs, inputs):
            expected = reference.reduced(arrays, op)[share_of(len(arrays[0]))]
            reference.assert_matches(to_host(output), expected, op == hvd.Average)

    parts = [np.zeros_like(arrays[0]) for arrays in inputs]
    for part, arrays in zip(parts, inputs):
        part[share_of(len(part))] = arrays[0][share_of(len(part))]
    parts = [to_device(part) for part in parts]
    for output, arrays in zip(call(library.GATHER_SHARES, parts, outputs=parts).result(), inputs):
        reference.assert_matches(to_host(output), arrays[0])


def check_shared_memory():
    """Each rank writes its share, and reads what all of its host have written."""
    expected = np.arange(100_003)
    like = [np.empty_like(expected), expected[:0]]
    request = Call(library.SHARE_MEMORY, like)
    request.result()
    share, found = share_of(len(expected)), np.ones_like(expected)
    address = request.receipt[0]
    ctypes.memmove(address + 8 * share.start, expected[share].ctypes.data, expected[share].nbytes)
    Call(library.BARRIER, []).result()
    ctypes.memmove(found.ctypes.data, address, found.nbytes)
    for each in request.receipt:
        library.engine().hvdtf_release_shared(each)
    reference.assert_matches(found, expected)
