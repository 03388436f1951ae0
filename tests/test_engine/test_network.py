"""Collectives between hosts: their values, and the bytes and messages that they cost."""

import re

import numpy as np
import pytest
from harness import reference
from harness.arrays import Call, allreduce, barrier, start_allreduce
from harness.build import with_doubles
from harness.hosts import Link
from harness.launch import TESTS, Launch, run
from harness.ranks import on
from programs import soak

import hvd_tf as hvd
from hvd_tf._core import job
from hvd_tf._core.binding import library

pytestmark = pytest.mark.legs("tf1.15", "latest")

UNEVEN = "1+2+1"
MIB = 2**20


def bytes_sent_by_host():
    barrier()
    with open("/proc/self/net/dev") as table:
        return sum(int(line.split()[9]) for line in table if line.split()[0] == "eth0:")


def host_sums(arrays):
    leaders = job.current().leaders
    return [sum(x for x, at in zip(arrays, leaders) if at == host) for host in sorted(set(leaders))]


@on(UNEVEN)
@pytest.mark.parametrize(
    "kind, most",
    [
        (library.ALLREDUCE, 4 / 3),
        (library.REDUCESCATTER, 3 / 4),  # all but the share of the host's ranks
        (library.BROADCAST, 1),
        (library.ALLGATHER, 1),
        (library.ALLTOALL, 1),
    ],
)
def test_tensors_beyond_the_window_cost_only_their_bytes(kind, most):
    size, rank, total = hvd.size(), hvd.rank(), 24 * MIB
    count = total // 4 // (size if kind == library.ALLGATHER else 1)
    arrays = [reference.values(5, each, (count,), "float32") for each in range(size)]
    expected = {
        library.ALLREDUCE: lambda: sum(arrays),
        library.REDUCESCATTER: lambda: np.split(sum(arrays), size)[rank],
        library.BROADCAST: lambda: arrays[2],
        library.ALLGATHER: lambda: np.concatenate(arrays),
        library.ALLTOALL: lambda: np.concatenate([np.split(x, size)[rank] for x in arrays]),
    }[kind]()
    options = {"splits": [count // size] * size} if kind == library.ALLTOALL else {}
    before = bytes_sent_by_host()
    reference.assert_matches(Call(kind, [arrays[rank]], root=2, **options).result()[0], expected)
    assert 0.99 * most < allreduce((bytes_sent_by_host() - before) / total, op=hvd.Max) < 1.1 * most


@on(UNEVEN)
@pytest.mark.parametrize("wire", ["", "float16", "bfloat16"])
def test_inputs_sent_with_the_agreement_give_the_same_bits(wire):
    random = np.random.default_rng(hvd.rank())
    for dtype in ["float16", "float32", "float64", "complex64"]:
        small = [random.normal(size=count).astype(dtype) for count in (1, 0, 37)]
        options = dict(op=hvd.Average, pre=0.3, post=1.7, wire=wire)
        alone = [Call(library.ALLREDUCE, small, name, **options) for name in "abc"]
        alone = [call.result() for call in alone]
        beside_large = Call(library.ALLREDUCE, [*small, np.ones(MIB // 8)], **options).result()
        for each in alone:
            assert [x.tobytes() for x in each] == [x.tobytes() for x in beside_large[:-1]]


@on(UNEVEN)
def test_bfloat16_on_the_wire_is_summed_in_float32():
    """In bfloat16 arithmetic, 256 + 1 is 256. In float16, 2**20 overflows."""
    arrays = [np.full(MIB, 2.0**20 * value, np.float32) for value in (256, 1, 0, 1)]
    total = start_allreduce(arrays[hvd.rank()], wire="bfloat16").result()[0]
    assert (total == sum(host_sums(arrays))).all()


def reduce_on_many_hosts():
    hvd.init()
    before = bytes_sent_by_host()
    assert (allreduce(np.ones(2 * MIB, np.float32)) == hvd.size()).all()
    share = (bytes_sent_by_host() - before) / (8 * MIB)
    soak.work("many", 60)
    print(f"sent {share:.2f}")


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize("layout", ["+".join("1" * 18)], ids=["18 hosts"])
def test_every_host_takes_an_equal_share(layout):
    program = f"import {__name__} as tests; tests.reduce_on_many_hosts()"
    shares = [*map(float, re.findall(r"sent ([\d.]+)", run(layout, ["-c", program], timeout=300)))]
    # A host that summed nothing would send the tensor once.
    assert len(shares) == 18 and min(shares) > 1.6 and max(shares) < 2.3, shares


@pytest.mark.parametrize("layout", ["1+2"])
def test_a_random_mix_on_links_with_delay(layout):
    program = [TESTS / "programs" / "soak.py", 300, "delay"]
    assert "300 collectives checked" in run(layout, program, link=Link(1e9, 0.001))


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize("layout", ["1+2+1"])
def test_a_fabric_that_shakes_hands_for_small_messages(layout):
    limits = {"OMPI_MCA_btl_tcp_eager_limit": "1024", "OMPI_MCA_btl_tcp_rndv_eager_limit": "1024"}
    program = [TESTS / "programs" / "soak.py", 150, "handshakes"]
    assert "150 collectives" in run(layout, program, env={**limits, "UCX_RNDV_THRESH": "1024"})


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize("layout", ["1+1+1"])
def test_mpi_never_writes_to_the_output_of_a_failed_call(layout):
    program = [TESTS / "programs" / "gpu_doubles.py", "fails_during_alltoall"]
    with Launch(layout, program, with_doubles(DOUBLE_NCCL_FAIL_AT="3")) as launch:
        launch.wait()
        assert "the output was left alone" in launch.output, launch.output


@pytest.mark.parametrize("layout", [2, "1+2+1"])
def test_the_bench_command(layout):
    collectives = ["allreduce", "Broadcast", "allgather", "reducescatter", "alltoall"]
    output = run(layout, ["-m", "hvd_tf", "bench", *collectives, "-b", "16K", "-e", "64KiB"])
    rows = re.findall(r"^ +(\d+) +([\d.]+) +([\d.]+) +([\d.]+) +0$", output, re.M)
    assert [int(row[0]) for row in rows] == [16384, 65536] * 5, output
    size, micros, rate, bus_rate = map(float, rows[1])
    assert rate == pytest.approx(size / micros / 1000, rel=0.05, abs=1e-4)
    assert bus_rate == pytest.approx(rate * (1 if layout == 2 else 1.5), abs=2e-4)
    assert ("MPI between 3 hosts" in output) == ("Slowest pair of hosts" in output) == (layout != 2)
