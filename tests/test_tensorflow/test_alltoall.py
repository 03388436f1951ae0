"""alltoall, against NumPy."""

import random

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import SEVERAL, everyones, session, to_array, to_tensor, v1, weighted_gradient
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_array_equal

import hvd_tf as hvd


@on(*EVERYWHERE)
def test_alltoall_with_random_splits():
    draw, n, me = random.Random(0), hvd.size(), hvd.rank()
    for seed, dtype in enumerate(reference.DTYPES * 2):
        most = draw.choice([0, 3, 40_000])
        splits = [[draw.randint(0, most) for _ in range(n)] for _ in range(n)]
        tail, spare = draw.choice([(), (3,), (2, 0)]), draw.randint(0, 2)
        inputs = [
            reference.values(seed, r, (sum(splits[r]) + spare, *tail), dtype) for r in range(n)
        ]
        rows, counts = hvd.alltoall(to_tensor(inputs[me]), splits[me])
        blocks = [np.split(x, np.cumsum(s))[me] for x, s in zip(inputs, splits)]
        reference.assert_matches(to_array(rows), np.concatenate(blocks))
        assert counts.numpy().tolist() == [s[me] for s in splits]


@on(*SEVERAL)
def test_alltoall_without_splits_in_a_graph():
    inputs = everyones(0, (2 * hvd.size(), 3))
    with session() as s:
        rows = hvd.alltoall(tf.constant(inputs[hvd.rank()]))
        assert rows.shape.as_list() == [None, 3]
        assert_array_equal(
            s.run(rows), np.vstack([np.split(x, hvd.size())[hvd.rank()] for x in inputs])
        )


@on(2)
@pytest.mark.parametrize(
    "splits, message",
    [
        (None, "3 rows do not divide among 2"),
        ([1], "1 entries, for 2"),
        ([], "has shape"),
        ([[1, 1]], "has shape"),
        ([2, 2], "adds up to 4"),
        ([-1, 2], "holds -1"),
    ],
)
def test_bad_splits(splits, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        hvd.alltoall([1.0, 2, 3], splits)


@on(2)
@pytest.mark.parametrize("split", [2**32 + 1, 1 - 2**32, 2**31])
def test_a_split_beyond_int32_is_refused(split):
    def refused():
        return pytest.raises(tf.errors.InvalidArgumentError, match=f"splits is 1, {split}")

    for splits in ([1, split], np.array([1, split]), tf.constant([1, split], tf.int64)):
        with refused():
            hvd.alltoall([1.0, 2], splits)
    with session() as s:
        fed = v1.placeholder(tf.int64, [None])
        rows, _ = hvd.alltoall([1.0, 2], fed)
        with refused():
            s.run(rows, {fed: [1, split]})
        with refused():
            s.run(hvd.alltoall([1.0, 2], np.array([1, split])))
        assert s.run(rows, {fed: [1, 1]}).tolist() == [hvd.rank() + 1] * 2


@on(*SEVERAL)
def test_the_gradient_goes_back_to_the_sender():
    n = hvd.size()
    grad = weighted_gradient(lambda x: hvd.alltoall(x, [2] * n, name="a")[0], np.ones(2 * n + 1))
    assert_array_equal(grad, [*np.repeat(np.arange(n) + 1, 2), 0])
