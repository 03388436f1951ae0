"""What every framework's benchmark shares: the table's cases, their values, and the clock."""

import json
import os
import socket
import statistics
import time
from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import resnet

Shape = Tuple[int, ...]
MIB = 2**20 // 4
ONE_FLOAT = "one float"
RESNET = "ResNet-50's 161 gradients"
CHAIN = "50 allreduces in a chain"
TRAINING = "training step, 10 million weights"
# The same step in a session, by optimizer. Only hvd_tf has the sharded ones.
STEPS = ["SGD", "SGD, sharded", "Adam", "Adam, sharded"]
SMALL_VARIABLES = "SGD on 1,000 small variables"
# The shapes, and how many times each tensor is reduced in a row.
TABLE: Dict[str, Tuple[List[Shape], int]] = {
    ONE_FLOAT: ([(1,)], 1),
    "1 MiB": ([(MIB,)], 1),
    "16 MiB": ([(16 * MIB,)], 1),
    "128 MiB": ([(128 * MIB,)], 1),
    RESNET: (resnet.gradient_shapes(), 1),
    "1,000 tensors of 1 KiB": ([(256,)] * 1000, 1),
    CHAIN: ([(256,)], 50),
}
TORCH_SIZES = {
    "4 B": 1,
    "64 KiB": MIB // 16,
    "1 MiB": MIB,
    "16 MiB": 16 * MIB,
    "128 MiB": 128 * MIB,
}
MESSAGES = {f"send, {name}": size for name, size in TORCH_SIZES.items() if size < 128 * MIB}
OTHERS = [f"{kind}, 16 MiB" for kind in ("broadcast", "allgather", "reducescatter", "alltoall")]
OTHERS += ["sparse gradient, a million rows", "fp16 compression, 16 MiB"]
OVERLAP = "a backward pass as long as its gradients take"
# Its layers, each with one gradient.
OVERLAP_SHAPES: List[Shape] = [(2 * MIB,)] * 50
# The same for a backward pass that computes. More rows take longer, and so get a slower link.
BACKWARD_SHAPES: List[Shape] = [(512, 512)] * 24
BACKWARD_ROWS = [1024, 4096]
WIDTHS = [784, 2048, 2048, 2048, 10]
BATCH = 32
SOCKET_VARIABLE = "BENCHMARK_SOCKET"
TURN_SECONDS = 0.08
# Steps this long vary little, so one is enough for a turn.
SLOW_STEP_SECONDS = 0.2


def pattern(shape: Shape, index: int = 0) -> np.ndarray:
    """Small whole numbers, so that every sum and half is exact even in float16."""
    period = np.roll(np.arange(251, dtype=np.float32), index)
    return np.tile(period, np.prod(shape) // 251 + 1)[: np.prod(shape)].reshape(shape)


def total_bytes(shapes: List[Shape]) -> int:
    return sum(4 * int(np.prod(shape)) for shape in shapes)


def unsharded(case: str) -> str:
    return case.replace(", sharded", "")


def batch(rank: int) -> Tuple[np.ndarray, np.ndarray]:
    random = np.random.RandomState(rank)
    return random.rand(BATCH, WIDTHS[0]).astype(np.float32), random.randint(10, size=BATCH)


def require(is_right: Any, case: str) -> None:
    if not is_right:
        raise AssertionError(f"{case}: a value is wrong")


def take_turns(case: str, step: Callable[[], Any], comm: Any) -> None:
    """Times a few steps whenever ``contest.py`` asks, which knows the result by the case's name."""

    def timed(count: int) -> List[float]:
        times = []
        for _ in range(count):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return times

    seconds = _of_rank_0(min(timed(2)), comm)
    seconds = seconds if seconds > SLOW_STEP_SECONDS else _of_rank_0(min(timed(3)), comm)
    count = 1 if seconds > SLOW_STEP_SECONDS else int(np.clip(TURN_SECONDS / seconds, 3, 1000))
    # With a delay, hosts can take turns at waiting, so that short and long steps alternate.
    average = statistics.mean if os.environ.get("LINK_HAS_DELAY") else statistics.median
    serve_turns(case, lambda: average(timed(count)), comm)


def serve_turns(case: str, turn: Callable[[], float], comm: Any) -> None:
    """``turn`` returns the seconds to report."""
    if comm.rank != 0:
        while _of_rank_0(0, comm):
            turn()
        return
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        with connection.makefile("rw") as stream:
            print(case, file=stream, flush=True)
            while _of_rank_0(bool(stream.readline()), comm):
                print(turn() * 1000, file=stream, flush=True)


def _of_rank_0(value: float, comm: Any) -> float:
    shared = np.array([value], np.float64)
    comm.Bcast(shared)
    return shared[0]


def publish(figures: Dict[str, Any], rank: int) -> None:
    if rank == 0:
        print("figures:", json.dumps(figures), flush=True)
