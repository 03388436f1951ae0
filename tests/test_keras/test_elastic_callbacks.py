"""Resuming `fit` from a state. tests/test_elastic/ has the jobs that lose workers."""

import collections

import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf.keras as hvd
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
