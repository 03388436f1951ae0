"""allreduce, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import everyones, session, to_array, to_tensor
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

SHAPES = [(), (0,), (3, 0, 2), (1,), (17, 5), (70_001,)]


@on(*EVERYWHERE)
@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_allreduce(dtype):
    cases = [(op, shape) for op in reference.reductions_for(dtype) for shape in SHAPES]
    inputs = [everyones(seed, shape, dtype) for seed, (_, shape) in enumerate(cases)]
    with session() as s:
        outputs = [
            hvd.allreduce(to_tensor(arrays[hvd.rank()]), op=op)
            for arrays, (op, _) in zip(inputs, cases)
        ]
        assert [output.shape.as_list() for output in outputs] == [list(c[1]) for c in cases]
        for result, arrays, (op, _) in zip(s.run(outputs), inputs, cases):
            expected = reference.reduced(arrays, op)
            reference.assert_matches(to_array(result), expected, op == hvd.Average)


@on(*EVERYWHERE)
def test_scale_factors():
    n, ranks = hvd.size(), np.arange(1, hvd.size() + 1)
    scaled = dict(prescale_factor=0.5, postscale_factor=3.0)
    for op, combine in [(hvd.Sum, np.sum), (hvd.Max, np.max), (hvd.Product, np.prod)]:
        for dtype in [tf.float16, tf.float32, tf.float64]:
            result = hvd.allreduce(
                tf.fill([50_000], tf.cast(hvd.rank() + 1, dtype)), op=op, **scaled
            )
            assert_array_equal(result, combine(ranks * 0.5) * 3)
    result = hvd.allreduce(tf.constant([7, -7]), op=hvd.Sum, **scaled)
    assert_array_equal(result, [9 * n, -9 * n])  # each scaling truncates toward zero


@on(3, "2+1")
def test_averages_lose_no_digits():
    assert hvd.allreduce(tf.constant(2**60 + 1, tf.int64)).numpy() == 2**60 + 1
    assert hvd.allreduce(tf.constant(60_000, tf.float16)).numpy() == 60_000
    assert hvd.allreduce(tf.constant(-1 if hvd.rank() else 0)).numpy() == 0


@on(3)
def test_half_types_accumulate_in_float32():
    value = tf.constant([2048, 1, 1][hvd.rank()], tf.float16)
    assert hvd.allreduce(value, op=hvd.Sum).numpy() == 2050


@on(2, "2+1")
def test_a_nan_on_any_rank_wins():
    value = np.where(np.arange(hvd.size()) == hvd.rank(), np.nan, 1.0)
    for op in [hvd.Min, hvd.Max]:
        assert np.isnan(hvd.allreduce(value, op=op)).all()


@on(*EVERYWHERE)
@pytest.mark.parametrize("count", [5, 300_001])
def test_fp16_compression(count):
    arrays = [np.random.RandomState(rank).normal(size=count) for rank in range(hvd.size())]
    for dtype in [np.float32, np.float64]:
        result = hvd.allreduce(arrays[hvd.rank()].astype(dtype), compression=hvd.Compression.fp16)
        assert result.dtype == dtype
        assert_array_equal(result, result.numpy().astype(np.float16))
        assert_allclose(result, np.mean(arrays, 0), atol=5e-3)
    exact = hvd.allreduce(tf.constant(2**20 + 1), compression=hvd.Compression.fp16)
    assert exact.numpy() == 2**20 + 1


@on(2)
def test_a_compressor_of_the_users_own():
    class Tenths:
        compress = staticmethod(lambda tensor: (tf.cast(tensor * 10, tf.int32), 10.0))
        decompress = staticmethod(lambda tensor, ctx: tf.cast(tensor, tf.float32) / ctx)

    assert hvd.allreduce(tf.constant(0.77), op=hvd.Sum, compression=Tenths).numpy() == np.float32(
        1.4
    )


@on(*EVERYWHERE)
def test_indexed_slices_beside_dense_tensors():
    def slices(rank, height):
        values = tf.fill([rank + 1, 2], rank + 1.0)
        return tf.IndexedSlices(values, tf.range(rank + 1), tf.constant([height, 2]))

    with session() as s:
        mixed = [tf.constant(1.0), slices(hvd.rank(), 5), tf.constant(2.0), slices(hvd.rank(), 7)]
        one, five, two, seven = hvd.grouped_allreduce(mixed, op=hvd.Sum)
        mean = hvd.allreduce(slices(hvd.rank(), 5))
        assert isinstance(mean, tf.IndexedSlices)
        total = sum(s.run(tf.convert_to_tensor(slices(rank, 7))) for rank in range(hvd.size()))
        assert s.run([one, two]) == [hvd.size(), 2 * hvd.size()]
        assert_array_equal(s.run(tf.convert_to_tensor(seven)), total)
        assert_array_equal(s.run(tf.convert_to_tensor(five)), total[:5])
        assert_allclose(s.run(tf.convert_to_tensor(mean)), total[:5] / hvd.size(), 1e-6)


@on(2)
@pytest.mark.parametrize("count", [5, 200_000])
def test_bf16_compression_keeps_the_range_of_float32(count):
    def rounded(array):
        return reference.widened(reference.narrowed(array, "bfloat16"))

    inputs = [np.random.RandomState(r).uniform(1e6, 2e6, count).astype("float32") for r in (0, 1)]
    options = dict(op=hvd.Sum, compression=hvd.Compression.bf16)
    result, whole = hvd.grouped_allreduce([inputs[hvd.rank()], 1001], **options)
    assert (result.dtype, whole.numpy()) == (tf.float32, 2002)
    assert_allclose(result, sum(inputs), rtol=2**-7)
    assert not np.allclose(result, sum(inputs), rtol=1e-5), "nothing was compressed"
    assert_array_equal(rounded(result.numpy()), rounded(sum(map(rounded, inputs))))
