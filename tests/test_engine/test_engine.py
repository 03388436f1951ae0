"""The engine's own promises, checked without a framework."""

import ctypes
import hashlib
import random
import re
import time

import numpy as np
import pytest
from harness.arrays import Call, allreduce, start_allreduce
from harness.launch import TESTS, Launch, run
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._core import job
from hvd_tf._core.binding import library

pytestmark = pytest.mark.legs("tf1.15", "latest")


@pytest.mark.parametrize("layout", [1, 7, "2+1", "1+3+2", "1+1+1+1+1"])
def test_a_random_mix_of_collectives(layout):
    assert "900 collectives checked" in run(layout, [TESTS / "programs" / "soak.py", 900, layout])


@on(3, 4, "2+1", "1+2+1")
def test_sums_have_the_same_bits_however_they_are_batched():
    counts = [1, 100, 5000, 70_000, 400_000] * 4
    inputs = [
        [
            np.random.default_rng([i, rank]).normal(size=n).astype(np.float32)
            for rank in range(hvd.size())
        ]
        for i, n in enumerate(counts)
    ]
    leaders = job.current().leaders
    # In rank order within each host, then in host order.
    expected = [
        sum(sum(x for x, at in zip(arrays, leaders) if at == host) for host in sorted(set(leaders)))
        for arrays in inputs
    ]
    for _ in range(5):
        calls = {}
        for i in random.sample(range(len(counts)), len(counts)):
            time.sleep(random.choice([0, 0, 0.002]))
            calls[i] = start_allreduce(inputs[i][hvd.rank()], str(i))
        assert all(calls[i].result()[0].tobytes() == expected[i].tobytes() for i in calls)


@on(3, "2+1", "1+2+1")
@pytest.mark.parametrize("count", [3, 100_000])  # with the agreement, and through the pipeline
def test_an_average_of_halves_keeps_their_whole_range(count):
    for value in np.float16([6e-8, 1.8e-7, 65_504]):
        assert (allreduce(np.full(count, value), op=hvd.Average) == value).all()
        compressed = allreduce(np.full(count, value, np.float32), op=hvd.Average, wire="float16")
        assert (compressed == value).all()
    mine = np.full(count, 12 * hvd.rank(), np.float16)
    assert (allreduce(mine, op=hvd.Average) == 6 * (hvd.size() - 1)).all()


@on(3, "2+1", "1+2+1")
def test_join_names_the_rank_that_took_the_last_step():
    """No pause lies between a rank's last step and its join, so a clock could not tell."""
    draw = random.Random(0)
    for _ in range(60):
        steps = draw.sample(range(hvd.size()), hvd.size())
        for _ in range(steps[hvd.rank()]):
            allreduce(1)
        last = (ctypes.c_int32 * 1)()
        Call(library.JOIN, [], answer=last).result()
        assert last[0] == np.argmax(steps)


@on(2, "2+1")
def test_a_request_is_withdrawn_or_committed_but_never_both():
    for step in range(150):
        if hvd.rank() == 0:
            first = start_allreduce(100, "racing")
            time.sleep(random.uniform(0, 0.002))
            first.cancel()
            was_withdrawn = first.exception() is not None
            total = allreduce(1, "racing") if was_withdrawn else first.result()[0]
            assert total == (1 if was_withdrawn else 100), step
        else:
            time.sleep(random.uniform(0, 0.002))
            total = allreduce(0, "racing")
        assert allreduce(total, "agreed") == total * hvd.size()


@on(1)
def test_compression_rounds_as_numpy_does():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate(
        [exact, ties, np.nextafter(ties, np.float32(0)), [65520, np.inf, np.nan]]
    )
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(allreduce(values.astype(np.float32), wire="float16"), expected)


def print_digest():
    hvd.init()
    digest = hashlib.sha256()
    values = np.random.default_rng(hvd.rank()).normal(size=100_003) * 10.0 ** (
        np.arange(100_003) % 14 - 9
    )
    for dtype in [np.float16, np.float32, np.float64, np.complex64]:
        for wire in ["", "float16", "bfloat16"]:
            arrays = [values.astype(dtype)]
            call = Call(library.ALLREDUCE, arrays, op=hvd.Average, pre=0.3, post=1.1, wire=wire)
            digest.update(call.result()[0].tobytes())
    if hvd.rank() == 0:
        print(library.engine().hvdtf_vector_instructions().decode(), "digest", digest.hexdigest())


def test_vector_and_baseline_code_give_the_same_bits():
    program = ["-c", "from test_engine import test_engine; test_engine.print_digest()"]
    best, baseline = (run(3, program, env=env) for env in [{}, {"_HVD_TF_BASELINE_CPU": "1"}])
    assert "baseline digest" in baseline
    assert re.findall(r"digest \w+", best) == re.findall(r"digest \w+", baseline)


@on(8)
def test_shared_memory_is_small_and_has_no_name():
    assert (allreduce(np.ones(2**24, np.float32)) == 8).all()
    with open("/proc/self/maps") as maps:
        lines = [line for line in maps if "/dev/shm/hvd_tf-" in line]
    ranges = [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]
    assert 0 < sum(end - start for start, end in ranges) < 32 * 2**20
    assert all(line.endswith("(deleted)\n") for line in lines)


@pytest.mark.parametrize("layout", ["2+2"])
def test_a_tensor_crosses_the_link_once_per_host(layout):
    program = (
        "import hvd_tf, numpy, harness.arrays as a; hvd_tf.init(); a.allreduce(numpy.ones(2**22))"
    )
    with Launch(layout, ["-c", program]) as launch:
        assert launch.wait() == 0, launch.output
        assert 1 <= launch.hosts.bytes_sent("beta") / 2**25 < 1.1


@on("2+1")
def test_ranks_on_unequal_hosts():
    facts = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert facts == [(0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2)][hvd.rank()]
    assert not hvd.is_homogeneous() and hvd.mpi_enabled() and hvd.mpi_threads_supported()
    assert hvd.global_process_set.ranks == [0, 1, 2]


@pytest.mark.parametrize(
    "comm", ["[2, 0] if me != 1 else [1]", "MPI.COMM_WORLD.Split(me % 2, -me)"]
)
def test_a_job_of_some_ranks(comm):
    program = f"""
from mpi4py import MPI
import hvd_tf as hvd, harness.arrays
me = MPI.COMM_WORLD.rank
hvd.init({comm})
facts = hvd.rank(), hvd.size(), harness.arrays.allreduce(me)
assert facts == [(1, 2, 2), (0, 1, 1), (0, 2, 2)][me]
print("checked")
"""
    assert run(3, ["-c", program]).count("checked") == 3
