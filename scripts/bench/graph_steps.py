"""One contender's times, under mpirun. Rank 0 prints them as JSON."""

import argparse
import importlib
import json
import statistics
import time
from typing import Any, Callable, List, Tuple

import numpy as np
import resnet
import tensorflow.compat.v1 as tf

MIB = 2**20 // 4
# The shapes, and how many times each tensor is reduced in a row.
CASES = {
    "one float": ([(1,)], 1),
    "1 MiB": ([(MIB,)], 1),
    "16 MiB": ([(16 * MIB,)], 1),
    "128 MiB": ([(128 * MIB,)], 1),
    "ResNet-50's 161 gradients": (resnet.gradient_shapes(), 1),
    "1,000 tensors of 1 KiB": ([(256,)] * 1000, 1),
    "50 allreduces in a chain": ([(256,)], 50),
}
SECONDS_PER_CASE = 0.7


def pattern(shape: Tuple[int, ...], index: int) -> np.ndarray:
    period = np.roll(np.arange(251, dtype=np.float32), index)
    return np.tile(period, np.prod(shape) // 251 + 1)[: np.prod(shape)].reshape(shape)


def measure(case: str, average: Callable[[Any], Any], mean_rank: float, comm: Any) -> float:
    shapes, depth = CASES[case]
    feeds, initializers, outputs = {}, [], []
    for index, shape in enumerate(shapes):
        start = tf.placeholder(tf.float32, shape)
        feeds[start] = pattern(shape, index) + comm.rank
        variable = tf.raw_ops.VariableV2(shape=shape, dtype=tf.float32)
        initializers.append(tf.assign(variable, start).op)
        value = tf.identity(variable, name=f"case{list(CASES).index(case)}_{index}")
        for _ in range(depth):
            value = average(value)
        outputs.append(value)
    step = tf.group(outputs)
    # Grappler would remove ops whose results nobody reads, Horovod's among them.
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(config=config) as session:
        session.run(initializers, feeds)
        warm_up = timed(lambda: session.run(step), 5)
        count = np.array([np.clip(SECONDS_PER_CASE / min(warm_up), 10, 3000)], np.int64)
        comm.Bcast(count)
        times = timed(lambda: session.run(step), count[0])
        for index, output in enumerate(session.run(outputs)):
            if not np.array_equal(output, pattern(shapes[index], index) + mean_rank):
                raise AssertionError(f"{case}: tensor {index} is wrong on rank {comm.rank}")
    return statistics.median(times) * 1000


def timed(run: Callable[[], None], count: int) -> List[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", choices=["hvd_tf", "horovod.tensorflow", "none"])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    if arguments.module == "none":
        average, mean_rank = (lambda value: value * 1.0), comm.rank
    else:
        hvd = importlib.import_module(arguments.module)
        hvd.init()
        average, mean_rank = hvd.allreduce, (comm.size - 1) / 2
    results = {}
    for case in arguments.cases:
        with tf.Graph().as_default():
            results[case] = measure(case, average, mean_rank, comm)
    if comm.rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
