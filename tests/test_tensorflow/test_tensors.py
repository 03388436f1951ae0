"""How every collective treats its tensors: groups, inputs and sizes."""

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import everyones, rank_sum, session, to_tensor, v1
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_array_equal

import hvd_tf as hvd


@on(*EVERYWHERE)
def test_groups_mix_dtypes():
    dtypes = ["float32", "int8", "complex128", "float16", "int64"]
    inputs = [everyones(i, (3 + 9001 * i,), dtype) for i, dtype in enumerate(dtypes)]
    with session() as s:
        mine = [to_tensor(arrays[hvd.rank()]) for arrays in inputs]
        sums, copies, rows = s.run(
            [
                hvd.grouped_allreduce(mine, op=hvd.Sum),
                hvd.grouped_broadcast([*mine, str(hvd.rank())], 0),
                hvd.grouped_allgather(mine),
            ]
        )
    assert copies[-1] == b"0"
    for i, arrays in enumerate(inputs):
        reference.assert_matches(sums[i], reference.reduced(arrays, hvd.Sum))
        reference.assert_matches(copies[i], arrays[0])
        reference.assert_matches(rows[i], np.concatenate(arrays))
    assert (
        hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == hvd.grouped_broadcast([], 0) == []
    )


@on(2, "2+1")
def test_inputs_are_left_alone():
    with session() as s:
        fed, array = v1.placeholder(tf.float32), np.full(100_000, hvd.rank(), np.float32)
        variables = [v1.Variable(array, use_resource=resource) for resource in (False, True)]
        s.run(v1.global_variables_initializer())
        shared = fed + 0.5
        outputs = [hvd.allreduce(x, op=hvd.Sum) for x in [fed, *variables]]
        *sums, _, after = s.run([*outputs, hvd.broadcast(shared, 0), shared], {fed: array})
        assert_array_equal(sums, rank_sum())
        assert_array_equal([array, after - 0.5, *s.run(variables)], hvd.rank())


@on(2)
@pytest.mark.legs("tf1.15")
def test_tensors_over_2_gib():
    count = 2**31 + 64
    with session() as s:
        # Placeholders keep Grappler from folding gigabytes of constants.
        value, last = v1.placeholder(tf.float16, []), v1.placeholder(tf.float16, [1])
        big = tf.concat([tf.fill([count // 2 - 1], value), last], 0)
        feeds = {value: hvd.rank() + 1, last: [10 * (hvd.rank() + 1)]}
        for output, first, final in [
            (hvd.allreduce(big, op=hvd.Sum), 3, 30),
            (hvd.broadcast(big, 1), 2, 20),
            (hvd.allgather(big[: count // 2 * hvd.rank()]), 2, 20),
        ]:
            result = s.run(output, feeds)
            bits = result.view(np.uint16)
            assert (result.nbytes, result[0], result[-1]) == (count, first, final)
            assert bits[:-1].min() == bits[:-1].max()
            del result, bits
