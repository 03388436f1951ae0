"""``python -m hvd_tf bench``: how fast this job's collectives are. It needs no framework."""

import statistics
import time
from typing import Any, Callable, List, NamedTuple, Tuple

import numpy as np

from hvd_tf import _info
from hvd_tf._core import job, reductions
from hvd_tf._core.binding import calls, library
from hvd_tf._core.bootstrap import mpi, startup

_SECONDS_PER_SIZE = 0.25
_PAIR_BYTES = 4 << 20
_FLOAT_BYTES = 4


class Collective(NamedTuple):
    kind: int
    # The share of the size that must cross each rank's link, as nccl-tests counts it.
    bus_factor: Callable[[int], float]


COLLECTIVES = {
    "allreduce": Collective(library.ALLREDUCE, lambda n: 2 * (n - 1) / n),
    "broadcast": Collective(library.BROADCAST, lambda n: 1),
    "allgather": Collective(library.ALLGATHER, lambda n: (n - 1) / n),
    "reducescatter": Collective(library.REDUCESCATTER, lambda n: (n - 1) / n),
    "alltoall": Collective(library.ALLTOALL, lambda n: (n - 1) / n),
}


def _values(rank: int, count: int) -> np.ndarray:
    """Small whole numbers, whose sums are exact, and which differ by rank and by place."""
    return np.resize(np.arange(rank, rank + 251, dtype=np.float32), count)


def _operands(kind: int, count: int) -> Tuple[np.ndarray, np.ndarray]:
    """This rank's input, and the right output. The larger of the two has ``count`` elements."""
    rank, size = job.rank(), job.size()
    if kind == library.ALLGATHER:
        parts = [_values(each, count // size) for each in range(size)]
        return parts[rank], np.concatenate(parts)
    mine, zeroth = _values(rank, count), _values(0, count)
    if kind == library.BROADCAST:
        return mine, zeroth
    if kind == library.ALLTOALL:
        block = np.split(zeroth, size)[rank]
        return mine, np.concatenate([block + each for each in range(size)])
    total = zeroth * size + np.float32(size * (size - 1) // 2)
    return mine, total if kind == library.ALLREDUCE else np.split(total, size)[rank]


def _run(kind: int, source: np.ndarray, output: np.ndarray, op: int = reductions.Sum) -> None:
    code, address = calls.dtype_code(source.dtype.name), output.ctypes.data
    calls.Call(
        kind,
        "",
        "bench",
        [(code, source.shape, source.nbytes, source.ctypes.data, address)],
        (source, output),
        lambda *_: address,
        reduction=op,
        answer=(library.c_int32 * job.size())(),
        inline_progress=True,
    ).wait()


def _most(value: float) -> float:
    result = np.array([value], np.float64)
    _run(library.ALLREDUCE, result, result, reductions.Max)
    return float(result[0])


def measure(name: str, size: int) -> Tuple[int, float, int]:
    """The bytes used, the mean seconds on the slowest rank, and the most wrong values on any."""
    kind = COLLECTIVES[name].kind
    parts = 1 if kind in (library.ALLREDUCE, library.BROADCAST) else job.size()
    count = max(1, size // _FLOAT_BYTES // parts) * parts
    source, expected = _operands(kind, count)
    output = np.zeros_like(expected)

    def timed(repeats: int) -> List[float]:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            _run(kind, source, output)
            times.append(time.perf_counter() - start)
        return times

    _most(0)
    repeats = int(np.clip(_SECONDS_PER_SIZE / _most(timed(1)[0]), 3, 1000))
    output.fill(np.nan)
    _most(0)
    # The mean, since ranks can take turns at waiting for each other.
    seconds = statistics.mean(timed(repeats))
    return (
        count * _FLOAT_BYTES,
        _most(seconds),
        int(_most(float(np.count_nonzero(output != expected)))),
    )


def _time_pair(comm: Any, peer: int) -> Tuple[float, float]:
    """The seconds of a round trip, and the bytes a second in each direction."""

    def quickest(size: int, repeats: int) -> float:
        out, back, times = np.ones(size, np.uint8), np.empty(size, np.uint8), []
        for _ in range(repeats):
            start = time.perf_counter()
            if comm.rank > peer:
                comm.Recv(back, peer)
            comm.Send(out, peer)
            if comm.rank < peer:
                comm.Recv(back, peer)
            times.append(time.perf_counter() - start)
        return min(times[1:])

    round_trip = quickest(1, 6)
    # The difference of two sizes leaves out the latency, and MPI's handshake.
    extra = quickest(_PAIR_BYTES, 4) - quickest(_PAIR_BYTES // 4, 3)
    return round_trip, 1.5 * _PAIR_BYTES / max(extra, 1e-9)


def _slowest_pairs(world: Any) -> List[str]:
    """Times every pair of hosts over MPI. Each round pairs each host with at most one other."""
    topology = job.current()
    leaders = sorted(set(topology.leaders))
    comm, timings = world.Dup(), []
    for turn in range(len(leaders)):
        if job.rank() in leaders:
            peer = leaders[(turn - leaders.index(job.rank())) % len(leaders)]
            timing = _time_pair(comm, peer) if peer != job.rank() else None
            if timing and job.rank() < peer:
                timings.append([job.rank(), peer, *timing])
        _most(0)  # the other ranks sleep here, where MPI would spin
    everyones = [timing for each in mpi.gather(comm, timings) for timing in each]
    comm.Free()

    def line(title: str, one: int, other: int, round_trip: float, rate: float) -> str:
        return (
            f"{title}: {topology.hostnames[one]} and {topology.hostnames[other]}, "
            f"{rate / 1e9:.3g} GB/s, round trip {round_trip * 1e6:.0f} us"
        )

    return [
        line("Slowest pair of hosts", *min(everyones, key=lambda timing: timing[3])),
        line("Longest round trip", *max(everyones, key=lambda timing: timing[2])),
    ]


def show(names: List[str], smallest: int, largest: int) -> None:
    startup.init()
    MPI, ranks, hosts = mpi.start(), job.size(), len(job.current().host_sizes)

    def say(line: str) -> None:
        if job.rank() == 0:
            print(line, flush=True)

    say(f"Ranks: {ranks}. Hosts: {hosts}. Transport: {_info.cpu_transport()} ({mpi.version(MPI)}).")
    rdma = _info.rdma_notice()
    if rdma:
        say(f"RDMA: {rdma}")
    wrong_in_all = 0
    for name in names:
        say(f"\n{name}, float32 in host memory")
        say("       bytes    time (us)  algbw (GB/s)  busbw (GB/s)  wrong")
        size = smallest
        while size <= largest:
            used, seconds, wrong = measure(name, size)
            rate = used / seconds / 1e9
            bus_rate = rate * COLLECTIVES[name].bus_factor(ranks)
            say(f"{used:>12} {seconds * 1e6:>12.1f} {rate:>13.4f} {bus_rate:>13.4f} {wrong:>6}")
            wrong_in_all += wrong
            size *= 4
    if hosts > 1:
        say("\n" + "\n".join(_slowest_pairs(MPI.COMM_WORLD)))
    if wrong_in_all:
        raise ValueError(f"{wrong_in_all} values were wrong.")
