"""SyncBatchNormalization, against Keras' layer on the whole batch."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from test_keras.models import (
    FAMILIES,
    IMAGES,
    IS_1,
    IS_KERAS_3,
    assert_same_weights,
    build,
    fit,
    keras,
    save_on_rank_0,
    sgd,
)
from test_keras.models import environment as environment


@on(2)
def test_sync_batch_normalization():
    whole = build(sgd(), middle=keras.layers.BatchNormalization(momentum=0.5))
    shared = build(
        hvd.DistributedOptimizer(sgd()), middle=hvd_tf.SyncBatchNormalization(momentum=0.5)
    )
    fit(whole, False), fit(shared, True)
    assert_same_weights(shared, whole, 1e-4)
    assert_allclose(shared.predict(IMAGES, verbose=0), whole.predict(IMAGES, verbose=0), atol=1e-4)


@on(2, "2+1")
def test_sync_batch_normalization_weighs_by_batch_size():
    batches = np.split(IMAGES[:20, 20:24], [17, 20][: hvd.size() - 1])
    layers = [hvd_tf.SyncBatchNormalization(epsilon=0.01) for _ in range(2)]
    assert layers[0].name != layers[1].name
    output = layers[0](tf.constant(batches[hvd.rank()]), training=True)
    combined = np.vstack(batches)
    expected = (batches[hvd.rank()] - combined.mean(0)) / np.sqrt(combined.var(0) + 0.01)
    assert_allclose(
        keras.backend.get_session().run(output) if IS_1 else output, expected, atol=1e-5
    )


SAVED = Path(__file__).with_name("saved")
OLD_FILES = (
    ["keras3.keras"] if IS_KERAS_3 else ["tf1.h5"] if IS_1 else ["keras2.h5", "keras2.keras"]
)


@on(2)
@pytest.mark.parametrize("file", ["new", *OLD_FILES])
def test_a_loaded_layer_uses_our_ranks(file, tmp_path):
    """Version 0.1.0 saved the old files, from the same untrained model as the new one."""
    family = FAMILIES[-1] if file.endswith("h5") else FAMILIES[0]
    path = str(SAVED / file)
    if file == "new":
        layer = hvd_tf.SyncBatchNormalization(momentum=0.5)
        model = build(hvd.DistributedOptimizer(sgd()), middle=layer)
        path = save_on_rank_0(model, tmp_path / ("model.h5" if IS_1 else "model.keras"))
    loaded = hvd.load_model(path)
    assert type(loaded.layers[2]) is hvd_tf.SyncBatchNormalization
    whole = build(sgd(family), middle=keras.layers.BatchNormalization(momentum=0.5))
    fit(whole, False), fit(loaded, True)
    assert_same_weights(loaded, whole, 1e-4)
