"""Our session helpers in an elastic loop, until "stop" exists. The argument names the helper."""

import os
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf
from programs.elastic_frameworks import MOMENTUM, RATE, WIDTH, X, Y
from programs.elastic_numpy import say

import hvd_tf as hvd

tf.disable_eager_execution()
hvd.init()
x, y = tf.placeholder(tf.float64), tf.placeholder(tf.float64)
weights = tf.Variable(np.zeros((WIDTH, 1)), name="w")
optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(np.float64(RATE), MOMENTUM))
loss = tf.reduce_mean((tf.matmul(x, weights) - y) ** 2)
step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
tf.summary.scalar("size", tf.norm(weights))


@hvd.elastic.run
def train(state):
    first = state.step
    while not any(hvd.allgather_object(os.path.exists("stop"))):
        session.run(step, {x: X[hvd.rank() :: hvd.size()], y: Y[hvd.rank() :: hvd.size()]})
        state.step += 1
        state.commit()
        if state.step == first + 4:
            say("trains", step=state.step)
        time.sleep(0.02)
    np.save(f"weights{hvd.rank()}", session.run(weights))
    say("done", step=state.step)


if sys.argv[1] == "Supervisor":
    manager = hvd.Supervisor(logdir="out", save_model_secs=0.2).managed_session()
else:
    manager = hvd.MonitoredTrainingSession(checkpoint_dir="out", save_checkpoint_steps=2)
with manager as session:
    train(hvd.elastic.TensorFlowState(session=session, step=0))
