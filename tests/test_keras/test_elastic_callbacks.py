"""Resuming `fit` from a state. tests/test_elastic/ has the jobs that lose workers."""

import collections

import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf.keras as hvd
from test_keras import models
from test_keras.models import BATCH, IMAGES, LABELS, STEPS, build, keras, sgd, value_of
from test_keras.models import environment as environment


class Record(keras.callbacks.Callback):
    def __init__(self, stop_after=None):
        super().__init__()
        self.batches, self.validated, self.stop_after = collections.Counter(), [], stop_after

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.batches[self.epoch] += 1
        assert not self.model.stop_training
        if self.stop_after == "batch":
            self.model.stop_training = True

    def on_epoch_end(self, epoch, logs=None):
        self.validated.append("val_loss" in logs)
        if self.stop_after == "epoch":
            self.model.stop_training = True


def resume(source, batches_done, record, order=1):
    model = build(hvd.DistributedOptimizer(sgd()))
    state = hvd.elastic.KerasState(model, batch=batches_done, epoch=0)
    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        record,
    ]
    options = dict(epochs=3, verbose=0, callbacks=callbacks[::order])
    batches = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(BATCH)
    if source == "arrays":
        model.fit(IMAGES, LABELS, BATCH, validation_data=(IMAGES, LABELS), **options)
    else:
        model.fit(batches.repeat(), steps_per_epoch=STEPS, validation_data=batches, **options)
    return state, value_of(model.optimizer.iterations)


@on(2)
@pytest.mark.parametrize("source", ["arrays", "endless dataset"])
def test_a_resumed_epoch_takes_the_steps_that_it_had_left(source):
    record = Record()
    state, steps = resume(source, 3, record)
    assert record.batches == {0: STEPS - 3, 1: STEPS, 2: STEPS}
    assert record.validated == [True] * 3
    assert (steps, state.epoch, state.batch) == (3 * STEPS - 3, 3, 0)


@on(2)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stop_after", ["batch", "epoch"])
def test_another_callback_can_stop_a_resumed_epoch(stop_after, order):
    record = Record(stop_after)
    resume("arrays", STEPS - 1, record, order)
    assert record.batches == {0: 1}


@on(2)
@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_a_resumed_fit_has_the_batches_and_the_epochs_of_an_unbroken_one(source):
    model, plain = build(hvd.DistributedOptimizer(sgd())), build(sgd())
    state = hvd.elastic.KerasState(model, batch=3, epoch=1)
    epochs = []
    callbacks = [
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, momentum_correction=False),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch)),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]
    options = dict(epochs=3 - state.epoch, verbose=0, callbacks=callbacks)
    if source == "arrays":
        model.fit(IMAGES, LABELS, BATCH, shuffle=False, **options)
    else:
        model.fit(tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(BATCH), **options)
    for epoch, first in (1, 3 * BATCH), (2, 0):
        schedule = keras.callbacks.LearningRateScheduler(lambda *_, epoch=epoch: 0.1 * 0.5**epoch)
        plain.fit(IMAGES[first:], LABELS[first:], BATCH, 1, 0, [schedule], shuffle=False)
    assert epochs == [1, 2] and state.epoch == 3
    models.assert_same_weights(model, plain)


@on(2)
def test_a_commit_waits_for_the_end_of_an_accumulated_update():
    model = build(hvd.DistributedOptimizer(sgd(), backward_passes_per_step=3))
    state, commits = hvd.elastic.KerasState(model), []
    state.commit = lambda: commits.append(value_of(model.optimizer.iterations))
    models.fit(model, True, epochs=3, callbacks=[hvd.elastic.CommitStateCallback(state, 2)])
    assert commits == [3, 6, 9, 12]


@on(2)
@pytest.mark.skipif(models.IS_1, reason="there, compile adds no loss scaler")
def test_a_state_has_the_loss_scaler_that_compile_adds():
    optimizer = hvd.DistributedOptimizer(sgd())
    with models.mixed_precision():
        model = build(optimizer)
    state = hvd.elastic.KerasState(model, optimizer)
    scaler = model.optimizer
    scale = scaler.dynamic_scale if models.IS_KERAS_3 else scaler._loss_scale.current_loss_scale
    scale.assign(2.0 ** (5 + hvd.rank()))
    state.sync()
    assert scaler is not optimizer and scale.numpy() == 32


@on(2)
def test_a_state_pairs_layers_that_keras_has_numbered_differently():
    names = [f"dense_{19 + hvd.rank()}", f"dense_{20 + hvd.rank()}"]
    model = build(hvd.DistributedOptimizer(sgd()), hvd.rank(), names=names)
    plain = build(sgd())
    hvd.elastic.KerasState(model).sync()
    models.fit(model, True)
    models.fit(plain, False)
    models.assert_same_weights(model, plain)
