"""Times a step outside XLA and inside, in turns. Usage: xla_steps.py gradients|training"""

import statistics
import sys
from typing import Any, Callable, Dict, List

import cases
import numpy as np
import tensorflow as tf
from mpi4py import MPI

import hvd_tf as hvd

comm = MPI.COMM_WORLD
keras = tf.keras
TURNS = 3
BATCH, TOKENS, WIDTH, BLOCKS = 16, 64, 64, 4


def gradients(jit_compile: bool) -> Callable[[], Any]:
    shapes = cases.TABLE[cases.RESNET][0]
    variables = [tf.Variable(cases.pattern(s, i) + comm.rank) for i, s in enumerate(shapes)]
    step = tf.function(lambda: list(map(hvd.allreduce, variables)), jit_compile=jit_compile)
    for index, output in enumerate(step()):
        expected = cases.pattern(shapes[index], index) + (comm.size - 1) / 2
        cases.require(np.array_equal(output, expected), cases.RESNET)
    return step


def training(jit_compile: bool) -> Callable[[], Any]:
    """The feed-forward blocks of a transformer, whose elementwise ops XLA fuses."""
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input([TOKENS, WIDTH])
    for _ in range(BLOCKS):
        hidden = keras.layers.Dense(4 * WIDTH, "gelu")(keras.layers.LayerNormalization()(x))
        x += keras.layers.Dense(WIDTH)(hidden)
    model = keras.Model(inputs, x)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse", jit_compile=jit_compile)
    batch = np.random.RandomState(comm.rank).rand(BATCH, TOKENS, WIDTH).astype(np.float32)
    batches = iter(tf.data.Dataset.from_tensors((batch, batch)).repeat())
    model.make_train_function()
    losses = [float(model.train_function(batches)["loss"]) for _ in range(10)]
    cases.require(losses[-1] < losses[0], "training")
    hvd.check_replicas(model.trainable_variables)
    return lambda: model.train_function(batches)


def main(case: str) -> None:
    hvd.init()
    if case == "training":  # so that one process has no more cores than a rank has
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    build = {"gradients": gradients, "training": training}[case]
    steps = {"uncompiled": build(False), "compiled": build(True)}
    times: Dict[str, List[float]] = {name: [] for name in steps}
    for name in [*steps] * TURNS:
        times[name].append(cases.median_ms(steps[name], comm))
    cases.publish({name: statistics.median(each) for name, each in times.items()}, comm.rank)


if __name__ == "__main__":
    main(*sys.argv[1:])
