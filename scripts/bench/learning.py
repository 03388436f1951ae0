"""Trains under mpirun, and publishes how well and with how many bytes, in TensorFlow 1.15.

Usage: learning.py MODULE RUN..., where a run is JSON, with the fields of ``Run``.
"""

import importlib
import json
import sys
import time
from typing import Any, Dict, NamedTuple

import cases
import graph_steps
import numpy as np
import tensorflow.compat.v1 as tf
from graph_steps import rank, size
from learning_tasks import TASKS


class Run(NamedTuple):
    task: str
    seed: int = 0
    low_rank: int = 0
    sync_every: int = 1
    fp16: bool = False
    steps: int = 0  # by default, the task's
    steps_between_tests: int = 0  # by default, there is one test, at the end
    is_timed: bool = False  # then it only takes turns at steps


def distributed(hvd: Any, optimizer: Any, run: Run) -> Any:
    options = {"sync_every": run.sync_every} if run.sync_every > 1 else {}
    if run.low_rank or run.fp16:
        compression = hvd.Compression
        options["compression"] = (
            compression.fp16 if run.fp16 else compression.low_rank(run.low_rank)
        )
    return hvd.DistributedOptimizer(optimizer, **options) if hvd else optimizer


def train(hvd: Any, run: Run) -> Dict[str, Any]:
    task = TASKS[run.task]
    (all_inputs, all_labels), test = task.data()
    steps = run.steps or task.steps
    tf.set_random_seed(run.seed)  # so that the ranks start alike
    inputs, labels = (tf.placeholder(x.dtype, [None, *x.shape[1:]]) for x in test)
    logits = task.network(inputs)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, -1), labels), tf.float32))
    counter = tf.train.get_or_create_global_step()
    warmup = tf.minimum(tf.cast(counter + 1, tf.float32) / task.warmup_steps, 1)
    optimizer = task.optimizer(warmup * tf.train.cosine_decay(task.rate, counter, steps))
    update = distributed(hvd, optimizer, run).minimize(loss, counter)
    join = hvd.join() if run.sync_every > 1 else tf.no_op()
    numbers = np.random.RandomState([run.seed, rank])
    own = np.arange(rank, len(all_labels), size)

    def step() -> None:
        chosen = numbers.choice(own, task.batch)
        session.run(update, {inputs: all_inputs[chosen], labels: all_labels[chosen]})

    with tf.Session(config=graph_steps.config()) as session:
        session.run(tf.global_variables_initializer())
        if run.is_timed:
            cases.take_turns("step", step, graph_steps.comm)
            return {}
        curve, seconds, sent = [], 0.0, 0
        period = run.steps_between_tests or steps
        for done in range(0, steps, period):
            before, start = graph_steps.bytes_on_link(), time.perf_counter()
            for _ in range(min(period, steps - done)):
                step()
            if done + period >= steps:
                session.run(join)
            seconds += time.perf_counter() - start
            sent += graph_steps.bytes_on_link() - before
            if rank == 0:
                curve.append(
                    [
                        seconds,
                        *map(
                            float, session.run([accuracy, loss], dict(zip([inputs, labels], test)))
                        ),
                    ]
                )
        weights = np.concatenate(session.run(tf.trainable_variables()), None)
    everyones = graph_steps.comm.allgather(weights.tobytes())
    cases.require(not hvd or everyones[rank] == everyones[0], "the ranks' weights")
    return {"curve": curve, "bytes": sent}


def main(module: str, *runs: str) -> None:
    hvd = None if module == "none" else importlib.import_module(module)
    if hvd:
        hvd.init()
    for run in runs:
        with tf.Graph().as_default():
            cases.publish({run: train(hvd, Run(**json.loads(run)))}, rank)


if __name__ == "__main__":
    main(*sys.argv[1:])
