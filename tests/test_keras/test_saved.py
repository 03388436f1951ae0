"""The models that programs/write_format_2.py stored open whole, and resume to the right values."""

from pathlib import Path

import pytest
from harness.ranks import on

import hvd_tf.keras as hvd
from test_keras.models import IS_1, IS_KERAS_3, LOSS, environment, fit, keras, sgd, value_of
from test_keras.test_sharding import assert_same_models, build, sharded

assert environment
FILES = ["keras3.keras"] if IS_KERAS_3 else ["tf1.h5"] if IS_1 else ["keras2.h5", "keras2.keras"]


@on(2)
@pytest.mark.parametrize("file", FILES)
def test_a_sharded_accumulating_optimizer(file):
    path = str(Path(__file__).with_name("saved") / f"format2_{file}")
    alone, again = keras.models.load_model(path), hvd.load_model(path)
    options = dict(backward_passes_per_step=2, average_aggregated_gradients=True)
    again.compile(sharded(again.optimizer, **options), LOSS)
    expected = build(sgd("legacy" if file == "keras2.h5" else "optimizers"))
    fit(expected, False)
    assert_same_models(alone, expected)
    assert value_of(again.optimizer.iterations) == 8  # it counts passes
    fit(expected, False), fit(alone, False), fit(again, True, passes=2)
    assert_same_models(alone, expected)
    assert_same_models(again, expected)
