"""Trains a sharded table, and loses rank 1 once. Usage: restart_tables.py FOLDER"""

import os
import signal
import sys

import numpy as np
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

folder = sys.argv[1]
tf.disable_eager_execution()
hvd.init()
table, counter = hvd.ShardedEmbedding(4, 1, np.zeros((4, 1))), tf.train.get_or_create_global_step()
optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
vectors = table(tf.range(4))
train = optimizer.minimize(-tf.reduce_sum(vectors), counter)
with hvd.MonitoredTrainingSession(checkpoint_dir=folder, save_checkpoint_steps=4) as session:
    for step in range(session.run(counter), 10):
        if step == 6 and hvd.rank() == 1 and not os.path.exists(f"{folder}/killed"):
            open(f"{folder}/killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        session.run(train)
    print("rows:", session.run(vectors)[:, 0].tolist(), flush=True)
