"""Times a step outside XLA or inside. Usage: xla_steps.py gradients|training|backward|alone 0|1"""

import functools
import os
import sys
from typing import Any, Callable, Dict

import cases
import numpy as np
import tensorflow as tf
from mpi4py import MPI

import hvd_tf as hvd

comm = MPI.COMM_WORLD
keras = tf.keras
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


def backward(jit_compile: bool, is_alone: bool = False) -> Callable[[], Any]:
    """Only the backward pass of each layer computes, since nothing could hide a forward one."""
    rows, width = int(os.environ["BACKWARD_ROWS"]), cases.BACKWARD_SHAPES[0][0]
    inputs = tf.Variable(tf.fill([rows, width], (comm.rank + 1) / rows))
    weights = [tf.Variable(tf.eye(width)) for _ in cases.BACKWARD_SHAPES]

    @tf.custom_gradient
    def layer(hidden: Any, weight: Any) -> Any:
        def gradients(grad: Any) -> Any:
            return tf.matmul(grad, weight, transpose_b=True), tf.matmul(
                inputs, grad, transpose_a=True
            )

        return tf.identity(hidden), gradients

    @tf.function(jit_compile=jit_compile)
    def step() -> Any:
        with tf.GradientTape() as tape:
            hidden = inputs
            for weight in weights:
                hidden = layer(tf.convert_to_tensor(hidden), tf.convert_to_tensor(weight))
            loss = tf.reduce_sum(hidden * inputs) * rows / (comm.rank + 1)
        return (tape if is_alone else hvd.DistributedGradientTape(tape)).gradient(loss, weights)

    mean = comm.rank + 1 if is_alone else (comm.size + 1) / 2
    cases.require(all(np.allclose(grad, mean, rtol=1e-3) for grad in step()), "backward")
    return step


def main(case: str, is_compiled: str) -> None:
    hvd.init()
    if case != "gradients":  # so that one process has no more cores than a rank has
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    builders: Dict[str, Any] = {"gradients": gradients, "training": training, "backward": backward}
    build = functools.partial(backward, is_alone=True) if case == "alone" else builders[case]
    cases.take_turns("step", build(is_compiled == "1"), comm)


if __name__ == "__main__":
    main(*sys.argv[1:])
