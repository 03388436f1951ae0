"""Trains under mpirun, and publishes how well and with how many bytes, in TensorFlow 1.15.

Usage: learning.py MODULE RUN..., where a run is JSON, with the fields of ``Run``.
"""

import importlib
import json
import sys
import time
from typing import Any, Dict, List, NamedTuple

import cases
import graph_steps
import numpy as np
import tensorflow.compat.v1 as tf
from graph_steps import comm, rank, size
from learning_tasks import TASKS


class Run(NamedTuple):
    task: str
    seed: int = 0
    low_rank: int = 0
    sync_every: int = 1
    fp16: bool = False
    steps: int = 0  # by default, the task's
    steps_in_turn: int = 0  # by default it takes no turns, and is tested only at the end
    is_tested: bool = True  # after each turn
    target: float = 1.0  # an accuracy, after which it passes its turns


def bytes_on_link() -> int:
    """Those that this host has sent, once all ranks have come here."""
    comm.Barrier()
    with open("/proc/self/net/dev") as table:
        return sum(int(line.split()[9]) for line in table if line.split()[0] == "eth0:")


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
    join = hvd.join() if run.sync_every > 1 else None
    numbers = np.random.RandomState([run.seed, rank])
    own = np.arange(rank, len(all_labels), size)

    result: Dict[str, List[float]] = {"accuracy": [], "loss": [], "bytes": []}
    starts = iter(range(0, steps, run.steps_in_turn or steps))

    def turn() -> float:
        if comm.bcast(max(result["accuracy"], default=0)) >= run.target:
            return 0
        left = steps - next(starts)
        count = min(run.steps_in_turn or steps, left)
        before, start = bytes_on_link(), time.perf_counter()
        for _ in range(count):
            chosen = numbers.choice(own, task.batch)
            session.run(update, {inputs: all_inputs[chosen], labels: all_labels[chosen]})
        if count == left and run.sync_every > 1:
            session.run(join)
        result["bytes"].append(bytes_on_link() - before)
        seconds = time.perf_counter() - start
        if rank == 0 and run.is_tested:
            scores = session.run([accuracy, loss], dict(zip([inputs, labels], test)))
            for name, score in zip(["accuracy", "loss"], scores):
                result[name].append(float(score))
        return seconds

    with tf.Session(config=graph_steps.config()) as session:
        session.run(tf.global_variables_initializer())
        cases.serve_turns(f"seed {run.seed}", turn, comm) if run.steps_in_turn else turn()
        weights = np.concatenate(session.run(tf.trainable_variables()), None)
    everyones = comm.allgather(weights.tobytes())
    cases.require(not hvd or everyones[rank] == everyones[0], "the ranks' weights")
    return result


def main(module: str, *runs: str) -> None:
    hvd = None if module == "none" else importlib.import_module(module)
    if hvd:
        hvd.init()
    for run in runs:
        with tf.Graph().as_default():
            cases.publish({run: train(hvd, Run(**json.loads(run)))}, rank)


if __name__ == "__main__":
    main(*sys.argv[1:])
