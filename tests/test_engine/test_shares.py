"""The collectives of the sharded optimizer."""

import ctypes
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import shares
from harness.arrays import Call
from harness.build import with_doubles
from harness.launch import TESTS, run
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._core.binding import library
from hvd_tf._core.errors import HorovodInternalError

pytestmark = pytest.mark.legs("latest")


@on(1, 2, 3, "2+1", "2+2")
def test_reducing_and_gathering_shares():
    for dtype in "float32", "bfloat16", "complex128":
        shares.check(dtype)


@on(1, 3, "2+1", "2+2")
def test_shared_memory_is_shared_and_released():
    def held():
        return Path("/proc/self/maps").read_text().count("memfd:"), psutil.Process().num_fds()

    shares.check_shared_memory()
    before = held()
    shares.check_shared_memory()
    assert held() == before


@on(3, "2+2")
def test_shares_are_balanced():
    share = shares.share_of(10**6)
    assert share.stop - share.start == pytest.approx(10**6 / hvd.local_size(), abs=200)


@on(2)
def test_a_joined_rank_is_named():
    if hvd.rank() == 0:
        tensors = [np.ones(5)]
        with pytest.raises(HorovodInternalError, match=r"rank 1 has called join\(\)"):
            Call(library.GATHER_SHARES, tensors, outputs=tensors).result()
    Call(library.JOIN, [], answer=(ctypes.c_int32 * 1)()).result()


def test_nccl_with_several_ranks_on_each_host():
    program = """
import gpu_values as v
from harness.device import counters
v.hvd.init()
v.check_shares(["float32"])
tensors, before = [v.to_device(v.np.ones(5000)) for _ in range(20)], counters()["nccl_groups"]
v.DeviceCall(v.shares.library.GATHER_SHARES, tensors, outputs=tensors).result()
print(f"right in {counters()['nccl_groups'] - before} groups")
"""
    output = run("2+2", ["-c", program], env=with_doubles(), cwd=TESTS / "programs")
    assert output.count("right in 1 groups") == 4 and "staged" not in output
