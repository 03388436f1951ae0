"""Resumes the graphs in tests/saved, which hold each of our ops. `save` made them, at two ranks."""

import sys
from pathlib import Path

import tensorflow.compat.v1 as tf

import hvd_tf as hvd

FOLDER = Path(__file__).parents[1] / "saved"


def save(name):
    def loop(body, x):
        return tf.while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, body(x)), [0, x])[1]

    weight = tf.get_variable("weight", initializer=10.0)
    loss = -weight * tf.cast(hvd.rank_op(), tf.float32)
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
    tf.group(optimizer.minimize(loss), name="train")
    ranks = loop(
        lambda x: loop(hvd.allgather, x), tf.placeholder_with_default([hvd.rank_op()], [None])
    )
    ranks = tf.identity(hvd.broadcast(ranks, 0), name="ranks")
    # 0.1 ends here.
    tf.identity(hvd.alltoall(ranks), name="swapped")
    tf.identity(hvd.reducescatter(ranks, op=hvd.Sum), name="scattered")
    with tf.control_dependencies([hvd.barrier()]):
        tf.identity(hvd.join(), name="last")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run("train")
        if hvd.rank() == 0:
            tf.train.Saver().save(session, str(FOLDER / name), write_state=False)


def resume():
    assert callable(hvd.allreduce)  # registers the ops
    rank, size = hvd.rank(), hvd.size()
    for name in ("0.1", "all_ops"):
        with tf.Session(graph=tf.Graph()) as session:
            tf.train.import_meta_graph(f"{FOLDER / name}.meta").restore(session, str(FOLDER / name))
            session.run("train")
            assert session.run("weight:0") == 10.5 + (size - 1) / 2
            assert session.run("ranks:0").tolist() == list(range(size))
            if name != "0.1":
                assert session.run("swapped:0").tolist() == [rank] * size
                assert session.run("scattered:0").tolist() == [rank * size]
                assert session.run("last:0") in range(size)
    print("resumed")


tf.disable_eager_execution()
hvd.init()
globals()[sys.argv[1]](*sys.argv[2:])
