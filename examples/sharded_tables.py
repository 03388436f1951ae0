"""Tables that no rank holds whole: mpirun -np 2 python examples/sharded_tables.py --logdir model

It predicts clicks from a user and an item, on made-up data. It trains, evaluates, and exports a
model that needs no hvd_tf. Run it again with more --steps, and any number of ranks, to go on.
"""

import argparse
import os
from typing import Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

parser = argparse.ArgumentParser()
parser.add_argument("--logdir", required=True)
parser.add_argument("--steps", type=int, default=300, help="in all runs together")
parser.add_argument("--rows", type=int, default=200_000, help="users, and as many items")
arguments = parser.parse_args()
tf.disable_eager_execution()
hvd.init()


def examples(seed: int, count: int) -> Tuple[np.ndarray, np.ndarray]:
    """Ids follow Zipf's law. A user clicks on the items of the same parity."""
    ids = (np.random.RandomState(seed).zipf(1.5, (count, 2)) - 1) % arguments.rows
    return ids, np.float32(ids.sum(axis=1) % 2 == 0)


def model() -> Tuple[tf.Tensor, tf.Tensor]:
    ids = tf.placeholder(tf.int64, [None, 2])
    users = hvd.ShardedEmbedding(arguments.rows, 16, name="users")
    items = hvd.ShardedEmbedding(arguments.rows, 16, name="items")
    return ids, tf.reduce_sum(users(ids[:, 0]) * items(ids[:, 1]), axis=1)


def own_share(seed: int, count: int) -> dict:
    mine = slice(hvd.rank(), None, hvd.size())
    return {tensor: array[mine] for tensor, array in zip([ids, clicks], examples(seed, count))}


ids, logits = model()
clicks = tf.placeholder(tf.float32, [None])
loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=clicks, logits=logits))
global_step = tf.train.get_or_create_global_step()
train = hvd.DistributedOptimizer(tf.train.AdagradOptimizer(2.0)).minimize(loss, global_step)
is_right = tf.equal(logits > 0, clicks > 0)
right_anywhere = hvd.allreduce(tf.count_nonzero(is_right), op=hvd.Sum)

with hvd.MonitoredTrainingSession(checkpoint_dir=arguments.logdir) as session:
    first = session.run(global_step)
    for step in range(first, arguments.steps):
        session.run(train, own_share(step + 1, 240))
    accuracy = session.run(right_anywhere, own_share(0, 10_000)) / 10_000

if hvd.rank() == 0:
    checkpoint = tf.train.latest_checkpoint(arguments.logdir)
    export = os.path.join(arguments.logdir, "export")
    with tf.Graph().as_default(), tf.Session(config=hvd.session_config()) as session:
        with hvd.whole_tables():
            ids, logits = model()
        tf.train.Saver().restore(session, checkpoint)
        if tf.io.gfile.exists(export):
            tf.io.gfile.rmtree(export)
        tf.saved_model.simple_save(session, export, {"ids": ids}, {"click": tf.sigmoid(logits)})
    print(f"steps {first} to {arguments.steps} on {hvd.size()} ranks, exported to {export}")
    print(f"test accuracy: {accuracy:.4f}")
