"""Trains the click-through model in a session. Usage: table_steps.py MODULE RUN, which is JSON."""

import importlib
import itertools
import json
import resource
import sys
from typing import Any, Callable, NamedTuple, Tuple

import cases
import clicks
import graph_steps
import psutil
import tensorflow.compat.v1 as tf
from graph_steps import comm, rank


class Run(NamedTuple):
    measures: str = "time"  # or "bytes", or the memory for "saving" or "resuming"
    folder: str = ""
    rows: int = clicks.ROWS
    tables: int = clicks.TABLES
    batch: int = clicks.BATCH
    is_grouped: bool = False


def build(hvd: Any, run: Run) -> Callable[[Any], float]:
    """Returns a function that takes a step, and gives its loss."""

    def table(name: str) -> Any:
        if hasattr(hvd, "ShardedEmbedding"):
            return hvd.ShardedEmbedding(run.rows, clicks.WIDTH, name=name)
        uniform = tf.random_uniform_initializer(-0.05, 0.05)
        whole = tf.get_variable(name, [run.rows, clicks.WIDTH], initializer=uniform)
        return lambda ids: tf.gather(whole, ids)

    ids = tf.placeholder(tf.int64, [None, run.tables])
    labels = tf.placeholder(tf.float32, [None, 1])
    tables, columns = [table(f"table_{i}") for i in range(run.tables)], tf.unstack(ids, axis=1)
    if run.is_grouped:
        vectors = hvd.grouped_lookup(tables, columns)
    else:
        vectors = [look_up(each) for look_up, each in zip(tables, columns)]
    logits = tf.layers.dense(tf.layers.dense(tf.concat(vectors, 1), clicks.HIDDEN, tf.nn.relu), 1)
    loss = tf.losses.sigmoid_cross_entropy(labels, logits)
    update = hvd.DistributedOptimizer(tf.train.AdagradOptimizer(clicks.RATE)).minimize(loss)
    data = itertools.cycle(zip(*clicks.batches(rank, run.rows, run.tables, run.batch)))
    return lambda session: session.run([loss, update], dict(zip([ids, labels], next(data))))[0]


def start(hvd: Any, run: Run) -> Tuple[Any, Callable[[], float]]:
    tf.set_random_seed(0)  # so that whole tables start alike with no broadcast
    step = build(hvd, run)
    session = tf.Session(config=graph_steps.config())
    session.run(tf.global_variables_initializer())
    return session, lambda: step(session)


def time_steps(hvd: Any, run: Run) -> None:
    _, step = start(hvd, run)
    first = step()
    cases.take_turns("step", step, comm)
    cases.require(0 < step() != first, "the loss")


def count_bytes(hvd: Any, run: Run) -> None:
    def received() -> int:
        comm.Barrier()
        cards = psutil.net_io_counters(pernic=True)
        return sum(each.bytes_recv for name, each in cards.items() if name != "lo")

    _, step = start(hvd, run)
    step()
    before = received()
    for _ in range(8):
        step()
    everyones = comm.allgather((received() - before) / 8)
    cases.publish({"most": max(everyones)}, rank)


def measure_memory(hvd: Any, run: Run) -> None:
    """The peak with tables of 100 rows is that of all but the tables."""
    peaks = []
    for rows in 100, run.rows:
        with tf.Graph().as_default():
            step, saver = build(hvd, run._replace(rows=rows)), tf.train.Saver()
            path, broadcast = f"{run.folder}/{rows}", hvd.broadcast_global_variables(0)
            with tf.Session(config=graph_steps.config()) as session:
                if rank == 0 and run.measures == "resuming":
                    saver.restore(session, path)
                else:
                    session.run(tf.global_variables_initializer())
                session.run(broadcast)
                for _ in range(4):
                    step(session)
                with hvd.saving_tables(session):
                    if rank == 0 and run.measures == "saving":
                        saver.save(session, path)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    cases.publish({"peak": max(comm.allgather(peaks[1] - peaks[0]))}, rank)


if __name__ == "__main__":
    module, chosen = importlib.import_module(sys.argv[1]), Run(**json.loads(sys.argv[2]))
    module.init()
    measure = dict(time=time_steps, bytes=count_bytes).get(chosen.measures, measure_memory)
    measure(module, chosen)
