"""Collectives on more hosts than one level holds, and the model of what they send."""

import ctypes
import importlib.util
import json
import re
import runpy
import sys

import pytest
from harness.build import ENGINE, shared_library
from harness.hosts import NAMES
from harness.launch import ROOT, TESTS, Hvdrun, ranks_per_host, run

pytestmark = pytest.mark.legs("tf1.15")

MODEL = runpy.run_path(str(ROOT / "scripts" / "bench" / "network_model.py"))
ALLREDUCE, REDUCESCATTER, BROADCAST, ALLGATHER = range(4)
RESNET_BYTES = 102_228_128
MESSAGE_BYTES = 60 << 10


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    names = [f"transport/network/{name}" for name in ("grid", "route", "router")]
    names += ["transport/network/inter_host_exchange", "transport/chunker"]
    sources = [ENGINE / f"{name}.cc" for name in (*names, "util/topology", "util/error")]
    target = tmp_path_factory.mktemp("routes") / "routes.so"
    library = ctypes.CDLL(shared_library(target, TESTS / "routes.cc", *sources))
    library.check.restype = ctypes.c_char_p
    return library


def traffic(routes, hosts, kind, size):
    most = (ctypes.c_uint64 * 3)()
    routes.count_traffic(hosts, kind, ctypes.c_size_t(size), 1 + hosts // 100, most)
    return list(most)


def test_values_and_their_order_in_every_shape_of_grid(routes):
    """With 272 hosts there are three levels."""
    for hosts in [*range(2, 41), 64, 127, 271, 272, 1021]:
        sizes = [16 * hosts, 16 * hosts * (1 + 300_000 // (16 * hosts))]
        assert routes.check(hosts, (ctypes.c_size_t * 2)(*sizes), 2) is None, hosts


@pytest.mark.parametrize("hosts", [2, 8, 16, 17, 64, 1000, 1021, 1024, 2000, 5000])
def test_the_model_agrees_with_the_routes(routes, hosts):
    # The model takes all slices to be equal, which matters where they are few.
    for size, tolerance in (16, 0), (1 << 20, 0.15), (RESNET_BYTES, 0.01):
        expected = MODEL["traffic"](size, hosts)
        peers, messages, sent = traffic(routes, hosts, ALLREDUCE, size)
        assert peers <= expected.peers <= max(15, 2.5 * hosts**0.5)
        assert (messages, sent) == pytest.approx(expected[1:], rel=tolerance), size


@pytest.mark.parametrize("kind, most", [(REDUCESCATTER, 1.02), (BROADCAST, 1.1), (ALLGATHER, 1.02)])
def test_the_other_collectives_on_a_thousand_hosts(routes, kind, most):
    size = 1024 * 2 * MESSAGE_BYTES
    peers, messages, sent = traffic(routes, 1024, kind, size)
    assert peers <= 32 and sent < most * size and sent / messages > 0.9 * MESSAGE_BYTES
    assert traffic(routes, 1024, kind, 16 * 1024)[1] <= 32


def test_the_projection_for_a_thousand_hosts():
    link, per_message = MODEL["Link"](100e9, 25e-6), 1e-6
    seconds = MODEL["predict"](RESNET_BYTES, 1024, link, 2, per_message)
    assert MODEL["limit"](RESNET_BYTES, 1024, link) / seconds > 0.8
    assert MODEL["predict"](4, 1024, link, 1, per_message) < 0.0003


@pytest.mark.parametrize(
    "layout, size",
    [("+".join("1" * 19), 2 << 20), ("+".join("1" * 64), 64 * MESSAGE_BYTES)],
    ids=["19 hosts", "64 hosts"],
)
def test_the_engine_on_many_hosts(layout, size, tmp_path):
    hosts, mpi = layout.count("1"), importlib.util.find_spec("mpi4py.MPI").origin
    source = TESTS / "programs" / "count_sends.cc"
    counter = shared_library(tmp_path / "counter.so", source, "-Wl,--no-as-needed", mpi)
    program = [TESTS / "programs" / "many_hosts.py", counter, size]
    output = run(layout, program, timeout=600, env={"OMPI_MCA_mpi_yield_when_idle": "1"})
    figures = json.loads(re.search("figures: (.*)", output)[1])
    print(figures)
    for name, each in ("one float", 16), ("allreduce", size):
        assert figures[name][:3] == pytest.approx(MODEL["traffic"](each, hosts), rel=0.07), name
    peers = MODEL["traffic"](size, hosts).peers
    assert all(sent[0] <= peers for sent in figures.values())
    assert figures["one float"][3] == MODEL["offers"](hosts)
    assert figures["small allgather"][1] <= 2 * peers + 2  # for the sizes, and for the values
    for name in "broadcast", "reducescatter", "allgather":
        assert figures[name][2] < 1.4 * size, name


@pytest.mark.parametrize("layout", ["2+1+1+1+1+1+1+1+1+2+1+1+1+1+1+1+3+1+1"], ids=["uneven"])
@pytest.mark.parametrize("flags", [[], ["--min-np", 23]], ids=["MPI", "UCX"])
def test_other_features_in_levels(layout, flags):
    """The tenth host is a spare."""
    counts = ranks_per_host(layout)
    where = ",".join(f"{name}:{count}" for name, count in zip(NAMES, counts))
    program = [sys.executable, TESTS / "programs" / "uneven_hosts.py"]
    env = {"OMPI_MCA_mpi_yield_when_idle": "1"}
    with Hvdrun(layout, ["-np", sum(counts), "-H", where, *flags, *program], env) as job:
        assert job.wait(300) == 0, job.output[-8000:]
        assert job.output.count("all is well") == sum(counts) and "ERROR" not in job.output
