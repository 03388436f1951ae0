"""TensorFlow jobs that go wrong. The first argument names the scenario."""

import gc
import resource
import sys
import time

import numpy as np
import psutil
import tensorflow.compat.v1 as tf

import hvd_tf as hvd


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def model(names):
    loss = sum(tf.get_variable(name, []) for name in names)
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
    return optimizer.minimize(loss)  # the line in the report


def one_rank_leaves(how):
    train, is_last = model(["weight"]), hvd.rank() == hvd.size() - 1
    try:
        with hvd.MonitoredTrainingSession() as session:
            for _ in range(5 if is_last else 10):
                session.run(train)
    except tf.errors.UnknownError as error:
        say("error at", time.time(), error.message)
        return
    say("fault at", time.time())
    if how == "shutdown":
        hvd.shutdown()
        time.sleep(4)


def has_an_extra_variable():
    train = model(["dense/kernel", *["dense_1/kernel"] * (hvd.rank() == hvd.size() - 1)])
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        while True:
            session.run(train)


def stalls_in_a_function():
    @tf.function
    def step():
        return hvd.allreduce(1.0, name=f"rank {hvd.rank()}")  # the line in the function

    tf.Session().run(step())


def runs_out_of_memory():
    rows = tf.placeholder(tf.int32, [])
    shape = tf.shape(hvd.allgather(tf.zeros([rows, 1000], tf.uint8), name="rows") + 1)
    then = hvd.allreduce(1, op=hvd.Sum)
    with tf.Session() as session:
        session.run([shape, then], {rows: 1})
        if hvd.rank() == 0:
            limit = psutil.Process().memory_info().vms + 400_000_000
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            say("shape", session.run(shape, {rows: 600_000 * hvd.rank()}).tolist())
        except tf.errors.ResourceExhaustedError as error:
            say(error.message)
        say("then", session.run(then))


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def changes_shapes(steps):
    count = tf.placeholder(tf.int32, [])
    values = tf.ones([count])
    step = tf.group(hvd.allreduce(values), hvd.allgather(values[hvd.rank() :]))
    counts = np.exp(np.random.RandomState(0).uniform(0, 12, int(steps))).astype(np.int32)
    with tf.Session(config=hvd.session_config()) as session:
        run = session.make_callable(step, [count])
        for part in np.split(counts, 5):
            for each in part:
                run(each)
            say("rank", hvd.rank(), "resident", resident_mib())


def builds_graphs(graphs):
    for part in np.split(np.arange(int(graphs)), 5):
        for i in part:
            with tf.Graph().as_default(), tf.Session(config=hvd.session_config()) as session:
                session.run([hvd.allreduce(1.0, name=f"{i} {j} " + "x" * 2000) for j in range(5)])
        say("rank", hvd.rank(), "resident", resident_mib())


if __name__ == "__main__":
    tf.disable_eager_execution()
    hvd.init()
    globals()[sys.argv[1]](*sys.argv[2:])
