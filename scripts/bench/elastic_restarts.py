"""Plain TensorFlow scripts, to run with and without --max-restarts.

Usage: elastic_restarts.py steps|endless
"""

import functools
import json
import os
import sys
import time
import timeit
from typing import Any, Callable, List

import cases
import numpy as np
import tensorflow as tf

import hvd_tf as hvd

v1 = tf.compat.v1
SMALL = [784, 256, 10]


def in_session(widths: List[int], work: Callable[[Callable[[], Any]], Any]) -> Any:
    """``work`` gets a function that takes a step, and returns the global step after it."""
    with tf.Graph().as_default():
        x, labels = cases.batch(hvd.rank())
        for rows, columns in zip(widths, widths[1:]):
            kernel = v1.Variable(tf.random.normal([rows, columns], stddev=rows**-0.5))
            logits = tf.matmul(x, kernel) + v1.Variable(tf.zeros(columns))
            x = tf.nn.relu(logits)
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        step = v1.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1e-5, 0.9))
        with tf.control_dependencies([optimizer.minimize(loss, step)]):
            train = step.read_value()
        hooks = [v1.train.StopAtStepHook(last_step=2**62)]
        with hvd.MonitoredTrainingSession(hooks=hooks) as session:
            return work(lambda: session.run(train))


def in_fit(widths: List[int], steps: int) -> float:
    import hvd_tf.keras

    keras, ends = tf.keras, []
    layers = [keras.layers.Dense(width, "relu") for width in widths[1:-1]]
    model = keras.Sequential([keras.Input(widths[:1]), *layers, keras.layers.Dense(widths[-1])])
    optimizer = hvd_tf.keras.DistributedOptimizer(keras.optimizers.SGD(1e-5, 0.9))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    callbacks = [
        hvd_tf.keras.callbacks.BroadcastGlobalVariablesCallback(0),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.time())
        ),
    ]
    data = tf.data.Dataset.from_tensors(cases.batch(hvd.rank())).repeat()
    model.fit(data, steps_per_epoch=steps, verbose=0, callbacks=callbacks)
    return 1000 * float(np.median(np.diff(ends)))


def say(event: str, step: int) -> None:
    place = dict(rank=hvd.rank(), size=hvd.size(), pid=os.getpid())
    print("@" + json.dumps(dict(place, event=event, step=int(step), time=time.time())))


def endless(step: Callable[[], Any]) -> None:
    is_first = True
    while True:
        done = step()
        if is_first:
            say("trains", done)
        is_first = False
        if hvd.rank() == 0:
            say("step", done)


def timed(steps: int, step: Callable[[], Any]) -> float:
    return 1000 * float(np.median(timeit.repeat(step, number=1, repeat=steps)))


hvd.init()
if sys.argv[1] == "endless":
    in_session(cases.WIDTHS, endless)
threads = max(1, len(os.sched_getaffinity(0)) // hvd.local_size())
tf.config.threading.set_intra_op_parallelism_threads(threads)
figures = {
    "session, 10 million weights": in_session(cases.WIDTHS, functools.partial(timed, 40)),
    "session, 200,000 weights": in_session(SMALL, functools.partial(timed, 800)),
    "Keras, 10 million weights": in_fit(cases.WIDTHS, 30),
    "Keras, 200,000 weights": in_fit(SMALL, 400),
}
if hvd.rank() == 0:
    print("figures:", json.dumps(figures), flush=True)
