"""Every form of every collective against NumPy, and their gradients against one process."""

import importlib.util
import time

import numpy as np
import pytest
import torch
from harness import reference
from harness.arrays import BFLOAT16
from harness.ranks import on

import hvd_tf.torch as hvd

LAYOUTS = (1, 3, "2+1")
SHAPES = [(), (0, 3), (7,), (5, 3), (300, 301)]


def to_tensor(array):
    if array.dtype == BFLOAT16:
        return torch.tensor(reference.widened(array)).bfloat16()
    return torch.tensor(array)


def to_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return reference.narrowed(tensor.float().numpy(), "bfloat16")
    return tensor.numpy()


def everyones(shape, dtype):
    return [reference.values(0, rank, shape, dtype) for rank in range(hvd.size())]


def mine(arrays):
    """Not contiguous on odd ranks."""
    tensor = to_tensor(arrays[hvd.rank()])
    return tensor.t().contiguous().t() if hvd.rank() % 2 else tensor


def check(tensor, expected, is_quotient=False):
    reference.assert_matches(to_array(tensor), np.asarray(expected), is_quotient)


def test_tensorflow_is_absent():
    assert importlib.util.find_spec("tensorflow") is None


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


@on(*LAYOUTS)
def test_the_other_collectives():
    size, rank = hvd.size(), hvd.rank()
    for dtype in reference.DTYPES:
        arrays = everyones((3 * size + 1, 2), dtype)
        check(hvd.broadcast(mine(arrays), size - 1), arrays[-1])
        check(hvd.synchronize(hvd.broadcast_async(mine(arrays), 0)), arrays[0])
        for in_place in (hvd.broadcast_, lambda *a: hvd.synchronize(hvd.broadcast_async_(*a))):
            tensor = mine(arrays)
            assert in_place(tensor, 0) is tensor
            check(tensor, arrays[0])

        ragged = [array[:each] for each, array in enumerate(arrays)]
        results = [hvd.allgather(mine(ragged)), hvd.synchronize(hvd.allgather_async(mine(ragged)))]
        results += hvd.grouped_allgather([mine(ragged)] * 2)
        results += hvd.synchronize(hvd.grouped_allgather_async([mine(ragged)]))
        for result in results:
            check(result, np.concatenate(ragged))

        even = [array[:-1] for array in arrays]
        check(hvd.alltoall(mine(even)), np.concatenate([np.split(x, size)[rank] for x in even]))
        splits, first = list(range(size)), sum(range(rank))
        for rows, counts in [
            hvd.alltoall(mine(arrays), splits),
            hvd.synchronize(hvd.alltoall_async(mine(arrays), torch.tensor(splits).int())),
        ]:
            check(rows, np.concatenate([array[first : first + rank] for array in arrays]))
            check(counts, np.full(size, rank, np.int32))

        if dtype != "bool":
            x, sums = mine(arrays), dict(op=hvd.Sum)
            for result in [
                hvd.reducescatter(x, **sums),
                hvd.synchronize(hvd.reducescatter_async(x, **sums)),
                *hvd.grouped_reducescatter([x, x], **sums),
                *hvd.synchronize(hvd.grouped_reducescatter_async([x], **sums)),
            ]:
                check(result, np.array_split(reference.reduced(arrays, hvd.Sum), size)[rank])


@on(3, "2+1")
def test_sparse_tensors():
    dense = [torch.eye(4)[: rank + 1].repeat(4, 1)[:4] * rank for rank in range(3)]
    for op, divisor in [(hvd.Sum, 1), (hvd.Average, 3)]:
        result = hvd.sparse_allreduce_async(dense[hvd.rank()].to_sparse(), "sparse", op)()
        torch.testing.assert_close(result.to_dense(), sum(dense) / divisor)
    with pytest.raises(ValueError, match="not Max"):
        hvd.sparse_allreduce_async(dense[0].to_sparse(), "sparse", hvd.Max)


MEANINGS = {
    "mean": (hvd.allreduce, lambda xs, r: xs.mean(0), 1),
    "sum": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=3),
        lambda xs, r: xs.sum(0) * 6,
        1,
    ),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max), lambda xs, r: xs.amax(0), 1),
    "min": (lambda x: hvd.allreduce(x, op=hvd.Min), lambda xs, r: xs.amin(0), 1),
    "product": (lambda x: hvd.allreduce(x, op=hvd.Product), lambda xs, r: xs.prod(0), 1),
    "alltoall": (hvd.alltoall, lambda xs, r: xs[:, 2 * r : 2 * r + 2].flatten(0, 1), 1),
    # These have Horovod's factors.
    "allgather": (hvd.allgather, lambda xs, r: xs.flatten(0, 1), 1 / 3),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs, r: xs[1], 1 / 3),
    "scattered mean": (hvd.reducescatter, lambda xs, r: xs.mean(0).chunk(3)[r], 3),
    "scattered sum": (
        lambda x: hvd.reducescatter(x, op=hvd.Sum),
        lambda xs, r: xs.sum(0).chunk(3)[r],
        3,
    ),
}


@on(3)
@pytest.mark.parametrize("kind", MEANINGS)
def test_gradients(kind):
    collective, meaning, factor = MEANINGS[kind]
    xs = torch.tensor(np.stack(everyones((6, 5), "float64")), requires_grad=True)
    for loss in [lambda y, rank: y.sum(), lambda y, rank: ((y + rank) ** 2).sum()]:
        (expected,) = torch.autograd.grad(sum(loss(meaning(xs, r), r) for r in range(3)), xs)
        x = xs[hvd.rank()].detach().requires_grad_()
        loss(collective(x), hvd.rank()).backward()
        torch.testing.assert_close(x.grad, expected[hvd.rank()] * factor)


@on(3, "2+1")
def test_handles_in_any_order():
    order = np.random.default_rng(hvd.rank()).permutation(50).tolist()
    handles = {i: hvd.allreduce_async(torch.tensor(i), name=f"n{i}", op=hvd.Sum) for i in order}
    hvd.barrier()
    for i, handle in handles.items():
        while not hvd.poll(handle):
            time.sleep(0.001)
        assert hvd.synchronize(handle) == 3 * i
        assert hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match="unknown"):
            hvd.poll(handle)


@on(3)
def test_errors_leave_the_job_usable():
    x = torch.ones(3)
    for error, words, call in [
        (hvd.HorovodInternalError, r"shape \[1\]", lambda: hvd.allreduce(x[: hvd.rank() + 1])),
        (hvd.HorovodInternalError, "root_rank", lambda: hvd.broadcast(x, hvd.rank())),
        (hvd.HorovodInternalError, "scalar", lambda: hvd.allgather(x[0])),
        (hvd.HorovodInternalError, "not Max", lambda: hvd.reducescatter(x, op=hvd.Max)),
        (ValueError, "root_rank is 7", lambda: hvd.broadcast_async(x, 7)),
        (ValueError, "not both", lambda: hvd.allreduce(x, True, op=hvd.Sum)),
        (ValueError, "adds up to 6", lambda: hvd.alltoall_async(x, [2, 2, 2])),
        (ValueError, "do not divide", lambda: hvd.alltoall(x[:2])),
        (ValueError, "float8", lambda: hvd.allreduce(x.to(torch.float8_e5m2))),
        (ValueError, "Expected a tensor, not 3", lambda: hvd.allreduce(3)),
    ]:
        with pytest.raises(error, match=words):
            call()
        assert hvd.allreduce(x, name="after", op=hvd.Sum)[0] == 3
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(x, name="twice")
        with pytest.raises(ValueError, match="still pending"):
            hvd.allreduce_async(x, name="twice")
    hvd.barrier()
    hvd.synchronize(handle if hvd.rank() == 0 else hvd.allreduce_async(x, name="twice"))


@on(3, "2+1")
def test_join():
    for _ in range(2):
        for step in range(hvd.rank()):
            assert hvd.allreduce(torch.tensor(3.0)) == 2 - step
        if hvd.rank() == 2:
            with pytest.raises(hvd.HorovodInternalError, match="has called join"):
                hvd.allgather(torch.ones(1))
            time.sleep(0.3)
        assert hvd.join() == 2


@on(3, "2+1")
def test_process_sets_and_objects():
    ends = hvd.add_process_set([0, 2])
    x = torch.tensor([hvd.rank() + 1.0])
    if ends.included():
        assert hvd.allreduce(x, process_set=ends) == 2
        assert hvd.broadcast(x, 2, process_set=ends) == 3
        assert hvd.allgather(x, process_set=ends).tolist() == [1, 3]
        hvd.barrier(ends)
    else:
        with pytest.raises(ValueError, match="does not hold rank 1"):
            hvd.allreduce(x, process_set=ends)
    assert hvd.allreduce(x, op=hvd.Sum) == 6  # unnamed calls still pair up
    assert hvd.remove_process_set(ends)
    assert hvd.broadcast_object({"f": lambda: 5} if hvd.rank() == 0 else None)["f"]() == 5
    assert hvd.allgather_object("x" * hvd.rank()) == ["", "x", "xx"]


@on(3)
def test_counts_past_32_bits_are_refused():
    x, big = torch.ones(3), 2**32 + 1
    for words, call in [
        (str(big), lambda: hvd.alltoall(x, [big, 1, 1])),
        (str(big), lambda: hvd.alltoall(x, torch.tensor([big, 1, 1]))),
        (str(2 - big), lambda: hvd.alltoall_async(x, np.array([2 - big, 1, 1]))),
        (str(big), lambda: hvd.alltoall(torch.empty(3 * big, 0))),
        (str(big), lambda: hvd.broadcast(x, big)),
        (str(big), lambda: hvd.broadcast_parameters([x], big)),
        (str(big), lambda: hvd.allreduce(x, op=big)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert hvd.allgather(torch.empty(big, 0)).shape == (3 * big, 0)
    assert hvd.reducescatter(torch.empty(3 * big, 0)).shape == (big, 0)
