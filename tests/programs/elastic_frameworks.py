"""Elastic scripts as written for Horovod. The argument names the framework.

Each fits one fixed batch with momentum, split among the ranks present, until "stop" exists.
"""

import os
import sys
import time

import numpy as np
from programs.elastic_numpy import say

ROWS, WIDTH, RATE, MOMENTUM = 12, 1100, 1e-6, 0.5
X = np.random.RandomState(0).normal(size=(ROWS, WIDTH))
Y = np.arange(ROWS, dtype=float)[:, None]


def alone(steps):
    weights, velocity = np.zeros((WIDTH, 1)), 0
    for _ in range(steps):
        velocity = MOMENTUM * velocity + 2 * X.T @ (X @ weights - Y) / ROWS
        weights = weights - RATE * velocity
    return weights


def own_rows():
    return X[hvd.rank() :: hvd.size()], Y[hvd.rank() :: hvd.size()]


def first_weights():
    return np.full((WIDTH, 1), float(hvd.rank()))


def must_stop():
    return any(allgather_object(os.path.exists("stop")))


def with_session(name, **options):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x, y = v1.placeholder(tf.float64), v1.placeholder(tf.float64)
        weights = v1.Variable(first_weights(), name="w")
        passes = options.get("backward_passes_per_step", 1)
        optimizer = v1.train.MomentumOptimizer(tf.constant(RATE / passes, tf.float64), MOMENTUM)
        optimizer = hvd.DistributedOptimizer(optimizer, name, **options)
        train = optimizer.minimize(tf.reduce_mean((tf.matmul(x, weights) - y) ** 2))
        broadcast = hvd.broadcast_global_variables(0)
        session = v1.train.MonitoredSession()  # finalizes the graph
    session.run(broadcast)  # which a new worker must leave to the state

    def step():
        for _ in range(passes):
            session.run(train, dict(zip((x, y), own_rows())))

    state = hvd.elastic.TensorFlowState(session=session)
    return state, step, lambda: session.run(weights)


def with_function():
    weights = tf.Variable(first_weights())
    velocity = tf.Variable(tf.zeros_like(weights))

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.float64)] * 2)
    def step(x, y):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((x @ weights - y) ** 2)
        velocity.assign(MOMENTUM * velocity + tape.gradient(loss, weights))
        weights.assign_sub(RATE * velocity)

    hvd.broadcast_variables([weights, velocity], 0)
    state = hvd.elastic.TensorFlowState([weights, velocity])
    return state, lambda: step(*own_rows()), weights.numpy


def with_torch(name, **options):
    model = torch.nn.ParameterDict({name: torch.tensor(first_weights())})
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)

    def step():
        x, y = map(torch.tensor, own_rows())
        share = hvd.size() if options.get("op") == hvd.Sum else 1
        ((x @ model[name] - y).square().mean() / share).backward()
        optimizer.step()
        optimizer.zero_grad()

    if not options:  # a first step, as in train_keras
        (0 * model[name]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return hvd.elastic.TorchState(model, optimizer), step, lambda: model[name].detach().numpy()


def train_side_by_side(trainers):
    states, steps, results = zip(*trainers)

    class Together(ObjectState):
        def save(self):
            [each.save() for each in (*states, super())]

        def restore(self):
            [each.restore() for each in (*states, super())]

        def sync(self):
            [each.sync() for each in (*states, super())]

    @hvd.elastic.run
    def train(state):
        first = state.step
        while not must_stop():
            [step() for step in steps]
            state.step += 1
            if state.step % 3 == 0:
                state.commit()
            if state.step == first + 4:
                say("trains", step=state.step)
            time.sleep(0.01)
        return state.step

    return train(Together(step=0)), [result() for result in results]


def train_keras(sharded):
    keras = tf.keras
    keras.backend.set_floatx("float64")
    layer = keras.layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.layers.InputLayer((WIDTH,)), layer])
    model.set_weights([first_weights()])
    model.compile(
        hvd.DistributedOptimizer(keras.optimizers.SGD(RATE, MOMENTUM), sharded=sharded), "mse"
    )
    if not sharded:
        # As Horovod's scripts do, to make the slots. These labels leave rank 0's weights at zero.
        model.fit(X, X @ first_weights(), ROWS, verbose=0)
    first_steps = int(not sharded)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0, step=0)

    class Count(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            state.step += 1

    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.elastic.CommitStateCallback(state, 2),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        Count(),
    ]

    @hvd.elastic.run
    def train(state):
        is_first = True
        while not must_stop():
            x, y = (np.tile(each, (5, 1)) for each in own_rows())
            model.fit(x, y, ROWS // hvd.size(), verbose=0, callbacks=callbacks, shuffle=False)
            if is_first:
                say("trains", step=state.step)
            is_first = False

    train(state)
    updates = keras.backend.get_value(model.optimizer.iterations)
    assert state.step == 5 * state.epoch == updates - first_steps
    return state.step, model.get_weights()


if __name__ == "__main__":
    from horovod.common.elastic import ObjectState

    from hvd_tf import allgather_object

    (kind,) = sys.argv[1:]
    if kind == "torch":
        import horovod.torch as hvd
        import torch
    else:
        import horovod.tensorflow as hvd
        import tensorflow as tf
    if kind.endswith("keras"):
        import horovod.tensorflow.keras as hvd
    hvd.init()
    if kind.endswith("keras"):
        steps, results = train_keras(sharded=kind != "keras")
    elif kind == "torch":
        trainers = [with_torch("a"), with_torch("b", op=hvd.Sum), with_torch("c", sharded=True)]
        steps, results = train_side_by_side(trainers)
    else:
        trainers = [with_session("a"), with_session("b", backward_passes_per_step=2)]
        trainers += [with_session("c", sharded=True)]
        trainers += [with_function()] if tf.executing_eagerly() else []
        steps, results = train_side_by_side(trainers)
    np.save(f"weights{hvd.rank()}", results)
    say("done", step=steps)
