"""Plain TensorFlow scripts, to run with and without --max-restarts.

Usage: elastic_restarts.py steps|endless
"""

import functools
import json
import os
import queue
import sys
import threading
import time
from typing import Any, Callable, List

import cases
import tensorflow as tf
from elastic_steps import Comm

import hvd_tf as hvd

v1 = tf.compat.v1
MODELS = {"10 million weights": cases.WIDTHS, "200,000 weights": [784, 256, 10]}


def in_session(widths: List[int], work: Callable[[Callable[[], Any], int], Any]) -> Any:
    """``work`` gets a function that takes a step and returns the global step, and its start."""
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
            return work(lambda: session.run(train), session.run(step))


def in_fit(widths: List[int], case: str) -> None:
    """One long ``fit``, which a callback holds between two turns."""
    import hvd_tf.keras

    keras, turns = tf.keras, Turns(case)
    layers = [keras.layers.Dense(width, "relu") for width in widths[1:-1]]
    model = keras.Sequential([keras.Input(widths[:1]), *layers, keras.layers.Dense(widths[-1])])
    optimizer = hvd_tf.keras.DistributedOptimizer(keras.optimizers.SGD(1e-5, 0.9))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    class TakeTurns(keras.callbacks.Callback):  # type: ignore[name-defined]
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.model.stop_training = not turns.wait()

    callbacks = [hvd_tf.keras.callbacks.BroadcastGlobalVariablesCallback(0), TakeTurns()]
    data = tf.data.Dataset.from_tensors(cases.batch(hvd.rank())).repeat()
    model.fit(data, steps_per_epoch=2**30, verbose=0, callbacks=callbacks)


class Turns:
    """Runs ``cases.take_turns`` in a thread, which lets a loop that is Keras' take single steps."""

    def __init__(self, case: str) -> None:
        self._asked: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._take_turns, args=[case], daemon=True).start()

    def wait(self) -> bool:
        """Follows each step, and returns whether another is wanted."""
        self._done.put(None)
        return self._asked.get()

    def _take_turns(self, case: str) -> None:
        self._done.get()
        try:
            cases.take_turns(case, self._step, Comm())
        finally:
            self._asked.put(False)

    def _step(self) -> None:
        self._asked.put(True)
        self._done.get()


def say(event: str, step: int) -> None:
    place = dict(rank=hvd.rank(), size=hvd.size(), pid=os.getpid())
    print("@" + json.dumps(dict(place, event=event, step=int(step), time=time.time())))


def endless(step: Callable[[], Any], start: int) -> None:
    """A flag for the first step would be a state in Python, which no restart hands over."""
    while True:
        done = step()
        if done == start + 1:
            say("trains", done)
        if hvd.rank() == 0:
            say("step", done)


def in_turns(case: str, step: Callable[[], Any], start: int) -> None:
    cases.take_turns(case, step, Comm())


hvd.init()
if sys.argv[1] == "endless":
    in_session(cases.WIDTHS, endless)
threads = max(1, len(os.sched_getaffinity(0)) // hvd.local_size())
tf.config.threading.set_intra_op_parallelism_threads(threads)
for size, widths in MODELS.items():
    in_session(widths, functools.partial(in_turns, f"session, {size}"))
for size, widths in MODELS.items():
    in_fit(widths, f"Keras, {size}")
