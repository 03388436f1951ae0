"""The collectives that only copy, and therefore take every dtype."""

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import everyones, session, to_array, to_tensor, v1
from harness.ranks import EVERYWHERE, on

import hvd_tf as hvd

SHAPES = [(), (0,), (3, 0, 2), (1,), (17, 5), (70_001,)]


@on(*EVERYWHERE)
@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_broadcast_and_ragged_allgather(dtype):
    root = hvd.size() - 1
    with session() as s:
        for seed, shape in enumerate(SHAPES):
            arrays = everyones(seed, shape, dtype)
            result = s.run(hvd.broadcast(to_tensor(arrays[hvd.rank()]), root))
            reference.assert_matches(to_array(result), arrays[root])
            ragged = [reference.values(seed, r, (r % 3, *shape), dtype) for r in range(hvd.size())]
            gathered = hvd.allgather(to_tensor(ragged[hvd.rank()]))
            assert gathered.shape.as_list() == [None, *shape]
            reference.assert_matches(to_array(s.run(gathered)), np.concatenate(ragged))


@on(*EVERYWHERE)
def test_strings():
    def rows(rank):
        return [[b"\0\xff" * rank, b""], [b"x" * 300_000 * rank, "é".encode()]][: rank + 1]

    mine = tf.constant(rows(hvd.rank()))
    assert hvd.allgather(mine).numpy().tolist() == sum(map(rows, range(hvd.size())), [])
    root = hvd.size() - 1
    assert hvd.broadcast(tf.constant("r" * hvd.rank()), root).numpy() == b"r" * root
    assert hvd.allgather(tf.zeros([0, 2], tf.string)).shape == (0, 2)


@on(2, "2+1")
def test_broadcast_in_place():
    twins = [tf.Variable([float(hvd.rank())], name="same"), tf.Variable(hvd.rank(), name="same")]
    assert [x.numpy().tolist() for x in hvd.broadcast_(twins, 1)] == [[1], 1]
    assert [x.numpy().tolist() for x in twins] == [[1], 1]
    with session() as s:
        old = v1.Variable(hvd.rank(), use_resource=False)
        s.run(old.initializer)
        assert s.run(hvd.broadcast_([old], 1)) == [1] and s.run(old) == 1
