"""Every form of allreduce, against NumPy."""

import pytest
import torch
from harness import reference
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_ops.tensors import LAYOUTS, check, everyones, mine

SHAPES = [(), (0, 3), (7,), (5, 3), (300, 301)]


@on(*LAYOUTS)
def test_allreduce_of_every_dtype_and_op():
    for dtype in reference.DTYPES:
        for op in reference.reductions_for(dtype):
            inputs = [everyones(shape, dtype) for shape in SHAPES]
            for output, arrays in zip(hvd.grouped_allreduce(map(mine, inputs), op=op), inputs):
                check(output, reference.reduced(arrays, op), op == hvd.Average)


@on(*LAYOUTS)
def test_the_forms_of_allreduce():
    for shape in [(5, 3), (1100, 1000)]:
        arrays = everyones(shape, "float32")
        options = dict(op=hvd.Sum, prescale_factor=0.5, postscale_factor=4)
        for suffix in ["", "_", "_async", "_async_"]:
            finish = hvd.synchronize if "async" in suffix else lambda result: result
            given = [mine(arrays) for _ in range(3)]
            version = given[0]._version
            one = finish(getattr(hvd, f"allreduce{suffix}")(given[0], **options))
            many = finish(getattr(hvd, f"grouped_allreduce{suffix}")(given[1:], **options))
            assert type(many) is (tuple if suffix else list)
            assert (given[0]._version > version) == suffix.endswith("_")
            for result, tensor in zip([one, *many], given):
                check(result, sum(arrays) * 2)
                assert (result is tensor) == suffix.endswith("_")
                if result is not tensor:
                    check(tensor, arrays[hvd.rank()])


@on(3)
def test_compression_and_the_old_argument():
    third = torch.tensor(1 / 3)
    sent = hvd.allreduce(third, op=hvd.Max, compression=hvd.Compression.fp16)
    assert sent.dtype == torch.float32 and sent == third.half() and sent != third

    class Negate:
        compress = staticmethod(lambda tensor: (-tensor, 10))
        decompress = staticmethod(lambda tensor, ctx: tensor * ctx)

    assert hvd.allreduce(torch.tensor(1.0), op=hvd.Sum, compression=Negate) == -30
    with pytest.warns(DeprecationWarning):
        assert hvd.allreduce(torch.tensor(1), False) == 3
    assert hvd.allreduce(torch.tensor(2**60 + 1)) == 2**60 + 1


@on(3, "2+1")
def test_sparse_tensors():
    dense = [torch.eye(4)[: rank + 1].repeat(4, 1)[:4] * rank for rank in range(3)]
    for op, divisor in [(hvd.Sum, 1), (hvd.Average, 3)]:
        result = hvd.sparse_allreduce_async(dense[hvd.rank()].to_sparse(), "sparse", op)()
        torch.testing.assert_close(result.to_dense(), sum(dense) / divisor)
    with pytest.raises(ValueError, match="not Max"):
        hvd.sparse_allreduce_async(dense[0].to_sparse(), "sparse", hvd.Max)


@on(2)
def test_the_warning_about_average_points_at_the_script():
    for function, value in (hvd.allreduce, torch.ones(1)), (hvd.grouped_allreduce, [torch.ones(1)]):
        with pytest.warns(DeprecationWarning) as caught:
            function(value, average=False)
        assert [each.filename for each in caught] == [__file__]
