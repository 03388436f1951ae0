"""`low_rank` and `sync_every` with Keras, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from harness import slow_links as task
from harness.ranks import on

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import IS_1, IS_KERAS_3, keras, sgd, value_of
from test_keras.models import environment as environment

each_case = pytest.mark.parametrize("rank, sync_every", task.CASES)
needs_2 = pytest.mark.skipif(IS_1, reason="1.15 runs these tests in graph mode")
SIZES = [int(np.prod(shape)) for shape in task.SHAPES.values()]


class Sines(keras.layers.Layer):
    """Gives the task's loss, for a batch that is one row."""

    def build(self, _):
        self.parts = [self.add_weight(name=name, shape=x) for name, x in task.SHAPES.items()]

    def call(self, row):
        flat = tf.concat([tf.reshape(each, [-1]) for each in self.parts], 0)
        return tf.reduce_sum(tf.sin(row * flat), 1, keepdims=True)


def compiled(rank, sync_every, wrap=lambda x: x, rule=None, **options):
    inputs = keras.Input([sum(SIZES)])
    model = keras.Model(inputs, Sines()(inputs))
    model.set_weights(list(task.start().values()))
    plain = sgd(learning_rate=task.RATE, momentum=task.MOMENTUM, **(rule or {}))
    optimizer = wrap(hvd.DistributedOptimizer(plain, **task.options(hvd, rank, sync_every)))
    model.compile(optimizer, lambda factor, loss: factor * loss, **options)
    return model


def data(steps, overflows=()):
    rows = [np.concatenate([*task.batch(step, hvd.rank()).values()], None) for step in steps]
    factors = [[np.inf if step in overflows and hvd.rank() == 1 else 1] for step in steps]
    return np.float32(rows), np.float32(factors)


def fit(model, steps, overflows=(), **options):
    model.fit(*data(steps, overflows), batch_size=1, shuffle=False, verbose=0, **options)


def weights_of(model):
    return dict(zip(task.SHAPES, map(value_of, model.weights)))


@on(2)
@each_case
def test_fit_ends_on_combined_weights(rank, sync_every):
    model = compiled(rank, sync_every)
    fit(model, range(10))
    task.assert_right(weights_of(model), task.expected(range(10), rank, sync_every))


@on(2)
@needs_2
@pytest.mark.parametrize("option", ["jit_compile", "run_eagerly", "steps_per_execution"])
@pytest.mark.parametrize("rank, sync_every", task.CASES[::2])
def test_each_way_to_run_a_step(option, rank, sync_every):
    model = compiled(rank, sync_every, **{option: 5 if option == "steps_per_execution" else True})
    fit(model, range(10))
    task.assert_right(weights_of(model), task.expected(range(10), rank, sync_every))


@on(2)
def test_validation_and_callbacks_see_combined_weights():
    class Watcher(keras.callbacks.Callback):
        def on_test_begin(self, *_):
            seen.append(weights_of(self.model))

        on_epoch_end = on_test_begin

    model, seen = compiled(None, 3), []
    validation = data([0]) if hvd.rank() == 0 else None
    fit(model, range(4), callbacks=[Watcher()], validation_data=validation)
    assert len(seen) == 2 - hvd.rank()
    for each in seen[0], seen[-1]:
        task.assert_right(each, task.expected(range(4), None, 3))


@on(2)
@pytest.mark.parametrize("rank", [None, task.RANK])
def test_a_rank_with_less_data_ends_its_fit_and_joins(rank):
    """Its early end of a round pairs with the other's regular one."""
    model = compiled(rank, 3, **({} if IS_1 else {"steps_per_execution": 2}))
    fit(model, range(10 if hvd.rank() else 4))
    own = weights_of(model)
    keras.backend.get_session().run(hvd_tf.join()) if IS_1 else hvd_tf.join()
    own = hvd_tf.broadcast_object(own, 1)
    task.assert_right(weights_of(model), own, 0)
    assert np.abs(own["kernel"] - task.expected(range(10))["kernel"]).mean() < 0.1


@on(2)
def test_overflows_and_changes_of_scale_leave_no_trace():
    def scaled(optimizer):
        if IS_1:
            scale = tf.train.experimental.DynamicLossScale(1024, increment_period=2)
            return keras.mixed_precision.experimental.LossScaleOptimizer(optimizer, scale)
        scaler = keras.mixed_precision.LossScaleOptimizer
        return scaler(optimizer, initial_scale=1024.0, dynamic_growth_steps=2)

    model = compiled(task.RANK, 1, scaled)
    fit(model, range(10), overflows=(3, 4))
    task.assert_right(weights_of(model), task.expected([0, 1, 2, 5, 6, 7, 8, 9], task.RANK))


@on(2)
@needs_2
def test_the_ranks_agree_on_the_moving_average_that_fit_ends_with():
    model = compiled(task.RANK, 3, rule=dict(use_ema=True, ema_momentum=0.5))
    fit(model, range(6))
    task.assert_right(weights_of(model), task.expected(range(6), task.RANK, 3), 0.5)


@on(2)
def test_a_saved_model_is_ordinary(tmp_path):
    def train(optimizer):
        model = keras.Sequential([keras.layers.Dense(32, input_shape=[32])])
        model.compile(optimizer, "mse")
        rows = np.random.RandomState(hvd.rank()).rand(8, 32)
        model.fit(
            rows, rows, 1, verbose=0, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        )
        return model

    def state_of(model):
        state = model.optimizer.variables
        return [tuple(each.shape) for each in (state() if callable(state) else state)]

    model = train(hvd.DistributedOptimizer(sgd(), **task.options(hvd, 2, 3)))
    path = str(tmp_path / f"{hvd.rank()}.{'keras' if IS_KERAS_3 else 'h5'}")
    model.save(path)
    loaded = keras.models.load_model(path)
    assert state_of(model) == state_of(train(sgd()))
    np.testing.assert_array_equal(
        loaded.get_weights()[0], hvd_tf.broadcast_object(model.get_weights()[0])
    )


@on(2)
def test_a_constraint_holds_after_an_approximated_round():
    layer = keras.layers.Dense(32, kernel_constraint=keras.constraints.NonNeg())
    model = keras.Sequential([keras.Input([32]), layer])
    model.compile(hvd.DistributedOptimizer(sgd(), **task.options(hvd, 2, 3)), "mse")
    rows = np.random.RandomState(hvd.rank()).randn(9, 32)
    model.fit(rows, -rows, 1, verbose=0)
    assert model.get_weights()[0].min() == 0


@on(2)
@needs_2
def test_a_model_with_no_optimizer_of_its_own_trains_two_heads():
    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [self.add_weight(shape=[], initializer="zeros") for _ in range(3)]

        def call(self, inputs):
            return inputs

        def train_step(self, data):
            trunk, *heads = self.parts
            for head in heads:
                optimizer.apply_gradients(
                    [(tf.constant(-1.0 - hvd.rank()), x) for x in (trunk, head)]
                )
            return {}

    model = Heads()
    plain = sgd(*["legacy"] * (not IS_KERAS_3), learning_rate=1.0, momentum=0.0)
    optimizer = hvd.DistributedOptimizer(plain, sync_every=4)
    if IS_KERAS_3:
        optimizer.build(model.parts)
    model.compile(optimizer=None) if IS_KERAS_3 else model.compile()
    model.fit(np.zeros([6, 1]), batch_size=1, verbose=0)
    assert [float(value_of(x)) for x in model.parts] == [18, 9, 9]
    for _ in range(2):
        model.train_step(None)
    hvd_tf.join()
    assert [float(value_of(x)) for x in model.parts] == [24, 12, 12]


@on(2)
@pytest.mark.skipif(not IS_1, reason="later Kerases seldom meet a v1 optimizer")
def test_fit_with_a_v1_optimizer():
    model = compiled(None, 1)
    plain = tf.compat.v1.train.MomentumOptimizer(task.RATE, task.MOMENTUM)
    model.compile(hvd_tf.DistributedOptimizer(plain, sync_every=3), lambda x, loss: x * loss)
    fit(model, range(10))
    task.assert_right(weights_of(model), task.expected(range(10), None, 3))


@on(2)
def test_a_rule_that_would_undo_the_averaging_is_refused():
    v1 = tf.compat.v1
    for rule in keras.optimizers.Ftrl(), v1.train.FtrlOptimizer(0.1):
        with pytest.raises(ValueError, match="sync_every=4 cannot go with Ftrl"):
            hvd_tf.DistributedOptimizer(rule, sync_every=4)
