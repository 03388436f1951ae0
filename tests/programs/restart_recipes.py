"""Horovod's usual scripts, with no elastic code. Usage: restart_recipes.py RECIPE STEPS [PAUSE]"""

import itertools
import sys
import time

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from programs.elastic_numpy import say
from programs.restart_model import FIRST, MOMENTUM, RATE, ROWS, WIDTH, batch, flat, maybe_die

import hvd_tf
from hvd_tf._tensorflow.compat import backing

v1 = tf.compat.v1
RECIPE, STEPS, PAUSE = sys.argv[1], int(sys.argv[2]), float([*sys.argv, 0][3])


def counted(hidden, passes):
    """Counts the forward pass, and reports it from the middle of the backward one."""

    def report(count):
        say("step", step=int(count) - 1)
        time.sleep(PAUSE)
        maybe_die("step", count - 1)
        return np.float64(1)

    with tf.control_dependencies([hidden]):
        count = tf.identity(v1.assign_add(passes, 1))

    @tf.custom_gradient
    def identity(x):
        def gradient(grad):
            with tf.control_dependencies([grad]):
                return grad * tf.reshape(tf.numpy_function(report, [count], tf.float64), [])

        return tf.identity(x), gradient

    return identity(hidden)


def graph(x, y, **options):
    w, v = (v1.Variable(each + hvd.rank(), name=name) for name, each in zip("wv", FIRST))
    passes = v1.Variable(np.float64(0), trainable=False, name="passes")
    loss = tf.reduce_mean((counted(x @ w, passes) @ v - y) ** 2)
    v1.add_to_collection("loss", loss)
    optimizer = v1.train.MomentumOptimizer(tf.constant(RATE, tf.float64), MOMENTUM)
    optimizer = hvd.DistributedOptimizer(optimizer, **options)
    return optimizer.minimize(loss, v1.train.get_or_create_global_step()), loss, [w, v, passes]


def fed_graph(**options):
    v1.disable_eager_execution()
    inputs = v1.placeholder(tf.float64, [None, WIDTH]), v1.placeholder(tf.float64, [None, 1])
    train, _, results = graph(*inputs, **options)
    return train, results, lambda step: dict(zip(inputs, own_batch(step)))


def own_batch(step):
    return batch(step, hvd.rank(), hvd.size())


def endless_dataset():
    def batches():
        yield from map(own_batch, range(STEPS))

    shapes = [None, WIDTH], [None, 1]
    return tf.data.Dataset.from_generator(batches, (tf.float64,) * 2, shapes).repeat()


def on_rank_0(value):
    return value if hvd.rank() == 0 else None


class Saving(v1.train.CheckpointSaverListener):
    def before_save(self, session, step):
        maybe_die("save", step)


class Results(v1.train.SessionRunHook):
    def begin(self):
        self.variables = [x for x in v1.global_variables() if x.op.name in ("w", "v", "passes")]

    def end(self, session):
        self.values = session.run(self.variables)


class Log(v1.train.SessionRunHook):
    """It counts in Python, but can only watch."""

    count = 0

    def after_run(self, run_context, run_values):
        self.count += 1


def monitored(**options):
    train, _, feed = fed_graph(**options)
    step, results = v1.train.get_global_step(), Results()
    hooks = [hvd.BroadcastGlobalVariablesHook(0), v1.train.StopAtStepHook(last_step=STEPS), results]
    hooks.append(Log())
    if hvd.rank() == 0:
        hooks.append(v1.train.CheckpointSaverHook("out", save_steps=4, listeners=[Saving()]))
    with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
        while not session.should_stop():
            session.run(train, feed(session.run(step)))
    return results.values


def accumulating():
    return monitored(backward_passes_per_step=3)


def in_rounds():
    global MOMENTUM
    MOMENTUM = 0  # since each rank would have its own
    return monitored(sync_every=5)


def sharded():
    return monitored(sharded=True)


def adasum():
    global MOMENTUM
    MOMENTUM = 0  # since each rank would have its own
    return monitored(op=hvd.Adasum)


def feeding_hook():
    train, _, feed = fed_graph()

    class Feed(v1.train.SessionRunHook):
        count = -1

        def before_run(self, run_context):
            self.count += 1
            return v1.train.SessionRunArgs([], feed(self.count))

    results = Results()
    hooks = [hvd.BroadcastGlobalVariablesHook(0), v1.train.StopAtStepHook(last_step=STEPS), results]
    with v1.train.MonitoredTrainingSession(hooks=[*hooks, Feed()]) as session:
        while not session.should_stop():
            session.run(train)
    return results.values


def accumulating_helper():
    return helper(backward_passes_per_step=3)


def helper(**options):
    v1.disable_eager_execution()
    train, _, _ = graph(*v1.data.make_one_shot_iterator(endless_dataset()).get_next(), **options)
    hooks = [v1.train.StopAtStepHook(num_steps=STEPS), Results()]
    with hvd_tf.MonitoredTrainingSession(
        "", True, "out", hooks=hooks, save_checkpoint_steps=4
    ) as x:
        while not x.should_stop():
            x.run(train)
    return hooks[1].values


def estimator(config=None):
    def model(features, labels, mode):
        train, loss, _ = graph(features, labels)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    config = config or tf.estimator.RunConfig(on_rank_0("out"), save_checkpoints_steps=4)
    hooks = [hvd.BroadcastGlobalVariablesHook(0), Results()]
    trainer = tf.estimator.Estimator(model, config=config)
    trainer.train(endless_dataset, hooks, STEPS, saving_listeners=[Saving()])
    return hooks[1].values


def run_config():
    return estimator(hvd_tf.run_config("out", save_checkpoints_steps=4))


def in_stages():
    """Rank 0 alone has the checkpoints by which `train` skips a stage that is done."""

    def model(features, labels, mode):
        x, y = tf.numpy_function(own_batch, [v1.train.get_global_step()], [tf.float64] * 2)
        train, loss, _ = graph(tf.reshape(x, [-1, WIDTH]), tf.reshape(y, [-1, 1]))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    hooks = [hvd.BroadcastGlobalVariablesHook(0), Results()]
    trainer = tf.estimator.Estimator(model, on_rank_0("out"))
    for end in range(STEPS // 2, STEPS + 1, STEPS // 2):
        trainer.train(lambda: (tf.zeros(1), tf.zeros(1)), hooks, max_steps=end)
        maybe_die("between", end)
    return hooks[1].values


def our_supervisor():
    return supervisor(lambda: hvd_tf.Supervisor(logdir="out", summary_op=None))


def supervisor(make=lambda: v1.train.Supervisor(logdir=on_rank_0("out"), summary_op=None)):
    train, results, feed = fed_graph()
    broadcast = hvd.broadcast_global_variables(0)
    manager = make()
    with manager.managed_session() as session:
        session.run(broadcast)
        while not manager.should_stop():
            step = v1.train.global_step(session, manager.global_step)
            if step == STEPS:
                return session.run(results)
            session.run(train, feed(step))


def session(first=lambda start: start, **options):
    train, results, feed = fed_graph(**options)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(hvd.broadcast_global_variables(0))
        start = session.run(v1.train.get_global_step())
        loss, since = None, time.time()
        for step in range(first(start), STEPS):
            _, loss = session.run([train, v1.get_collection("loss")[0]], feed(step))
            print(loss, time.time() - since)
            since = time.time()
            maybe_die("between", step)
            hvd.allgather_object(step)
        return session.run(results)


def by_hand():
    """Its update does not wait for all collectives."""
    v1.disable_eager_execution()

    class ByHand(v1.train.MomentumOptimizer):
        def compute_gradients(self, *args, **kwargs):
            return [(hvd.allreduce(g), x) for g, x in super().compute_gradients(*args, **kwargs)]

    hvd.DistributedOptimizer = lambda _: ByHand(tf.constant(RATE, tf.float64), MOMENTUM)
    return session()


def counting():
    """It reads the global step, and counts in Python all the same."""
    return session(first=lambda start: 0)


def fit(keras=tf.keras, halve=lambda _, rate: rate / 2, stages=1, **reducing):
    if keras is tf.keras:
        import horovod.tensorflow.keras as hvd
    else:
        import horovod.keras as hvd

    class Counted(keras.layers.Layer):
        def build(self, shape):
            options = dict(initializer="zeros", dtype="float64", trainable=False)
            self.passes = self.add_weight(name="passes", shape=(), **options)
            self.built = True

        def call(self, x):
            return counted(x, backing(self.passes))

        def compute_output_shape(self, shape):
            return shape

    class Batches(keras.callbacks.Callback):
        count = 0

        def on_batch_end(self, batch, logs=None):
            self.count += 1

    class Rates(keras.callbacks.Callback):
        """It could change the training by its list, which must so be handed over."""

        def __init__(self):
            super().__init__()
            self.history = {"optimizers": []}

        def on_batch_end(self, batch, logs=None):
            self.history["optimizers"].append(type(self.model.optimizer).__name__)

    class Save(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            assert logs["loss"] > 0
            maybe_die("save", epoch, lambda: open(f"epoch{epoch}.npy", "w").close())
            np.save(f"epoch{epoch}", flat(self.model.get_weights()))

    keras.backend.set_floatx("float64")
    first, second = (keras.layers.Dense(units, use_bias=False) for units in (2, 1))
    inputs, middle = keras.Input((WIDTH,)), Counted()
    model = keras.Model(inputs, second(middle(first(inputs))))
    first.set_weights([FIRST[0] + hvd.rank()])
    second.set_weights([FIRST[1]])
    optimizer = keras.optimizers.SGD(2 * RATE, MOMENTUM)
    model.compile(hvd.DistributedOptimizer(optimizer, **reducing), "mse")
    batches, rates, halve = Batches(), Rates(), keras.callbacks.LearningRateScheduler(halve)
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), halve, batches]
    callbacks += [] if reducing else [rates]  # a list cannot go back to an update's start
    callbacks += [hvd.callbacks.MetricAverageCallback(), *[Save()] * (hvd.rank() == 0)]
    options = dict(epochs=STEPS // 4, verbose=0, callbacks=callbacks)
    if keras is tf.keras:
        for stage in range(stages):
            first_epoch, options["epochs"] = (STEPS // 4 * x // stages for x in (stage, stage + 1))
            data = endless_dataset().skip(4 * first_epoch)
            model.fit(data, steps_per_epoch=4, initial_epoch=first_epoch, **options)
    else:
        model.fit_generator((own_batch(i) for i in range(sys.maxsize)), 4, **options)
    assert batches.count == STEPS, batches.count
    assert reducing or len(rates.history["optimizers"]) == STEPS, rates.history
    return [each for layer in (first, second, middle) for each in layer.get_weights()]


def accumulating_fit():
    return fit(backward_passes_per_step=3)


def staged_fit():
    return fit(stages=3)


def counting_fit():
    rates = (RATE / 2**epoch for epoch in itertools.count())
    return fit(halve=lambda *_: next(rates))


def standalone_fit():
    import keras

    return fit(keras)


if __name__ == "__main__":
    hvd.init()
    assert ROWS % hvd.size() == 0
    say("starts")
    maybe_die("start", 0)
    np.save(f"weights{hvd.rank()}", flat(globals()[RECIPE]()))
    say("done", step=STEPS)
