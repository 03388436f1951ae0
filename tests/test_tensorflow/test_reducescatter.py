"""reducescatter, against NumPy."""

import random

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import SEVERAL, everyones, to_array, to_tensor, weighted_gradient
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_array_equal

import hvd_tf as hvd


@on(*EVERYWHERE)
def test_reducescatter():
    draw = random.Random(1)
    for seed, dtype in enumerate(reference.DTYPES[1:] * 2):
        op = draw.choice([hvd.Sum, hvd.Average])
        shapes = [(draw.choice([0, 1, 7, 90_001]), *draw.choice([(), (3,)])) for _ in range(2)]
        inputs = [everyones(seed, shape, dtype) for shape in shapes]
        outputs = hvd.grouped_reducescatter([to_tensor(x[hvd.rank()]) for x in inputs], op=op)
        for output, arrays in zip(outputs, inputs):
            expected = np.array_split(reference.reduced(arrays, op), hvd.size())[hvd.rank()]
            reference.assert_matches(to_array(output), expected, op == hvd.Average)


@on(*SEVERAL)
def test_reducescatter_scaled_and_compressed():
    inputs = everyones(2, (300_001,))
    options = dict(
        op=hvd.Sum, prescale_factor=0.5, postscale_factor=3, compression=hvd.Compression.fp16
    )
    output = hvd.reducescatter(inputs[hvd.rank()], **options)
    assert_array_equal(output, np.array_split(sum(inputs) * 1.5, hvd.size())[hvd.rank()])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Sum or Average, not Min"):
        hvd.reducescatter([1.0], op=hvd.Min)
    with pytest.raises(tf.errors.InvalidArgumentError, match="scalar"):
        hvd.reducescatter(1.0)


@on(*SEVERAL)
def test_the_gradient_has_horovods_factor():
    n = hvd.size()
    owners = np.concatenate([[r + 1] * len(x) for r, x in enumerate(np.array_split(range(7), n))])
    for op, factor in [(hvd.Sum, n), (hvd.Average, 1)]:
        scatter = lambda x, op=op: hvd.reducescatter(x, op=op, prescale_factor=2)  # noqa: E731
        assert_array_equal(weighted_gradient(scatter, np.ones(7)), owners * 2 * factor)
