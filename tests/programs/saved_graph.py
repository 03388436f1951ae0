"""Resumes the graph in tests/saved, which holds each of our ops. `save`, at two ranks, made it."""

import sys
from pathlib import Path

import tensorflow.compat.v1 as tf

import hvd_tf as hvd

PREFIX = str(Path(__file__).parents[1] / "saved" / "0.1")


def save():
    def loop(body, x):
        return tf.while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, body(x)), [0, x])[1]

    weight = tf.get_variable("weight", initializer=10.0)
    loss = -weight * tf.cast(hvd.rank_op(), tf.float32)
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
    tf.group(optimizer.minimize(loss), name="train")
    ranks = loop(
        lambda x: loop(hvd.allgather, x), tf.placeholder_with_default([hvd.rank_op()], [None])
    )
    tf.identity(hvd.broadcast(ranks, 0), name="ranks")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run("train")
        if hvd.rank() == 0:
            tf.train.Saver().save(session, PREFIX, write_state=False)


def resume():
    assert callable(hvd.allreduce)  # registers the ops
    with tf.Session() as session:
        tf.train.import_meta_graph(f"{PREFIX}.meta").restore(session, PREFIX)
        session.run("train")
        assert session.run("weight:0") == 10.5 + (hvd.size() - 1) / 2
        assert session.run("ranks:0").tolist() == list(range(hvd.size()))
    print("resumed")


tf.disable_eager_execution()
hvd.init()
globals()[sys.argv[1]]()
