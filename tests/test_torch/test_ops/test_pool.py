"""Large outputs come from a pool, and must behave as any other tensor."""

import torch
from harness.ranks import on

import hvd_tf.torch as hvd

COUNT = 1 << 20  # 4 MiB of float32


def output(value):
    return hvd.allreduce(torch.full((COUNT,), float(value)))


@on(2)
def test_large_outputs_can_be_resized():
    x = torch.ones(2 * COUNT)
    for collective in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
        result = collective(x)
        count = len(result)
        assert result.resize_(2 * count)[:count].eq(1).all()
        result.untyped_storage().resize_(0)
        del result
        assert collective(x).eq(1).all()


@on(2)
def test_memory_is_reused_only_once_nothing_refers_to_it():
    view, array, storage = output(1)[5:], output(2).numpy(), output(3).untyped_storage()
    shared = output(4).share_memory_()
    del shared
    address = output(5).data_ptr()
    other = torch.empty(COUNT)  # it would get that address, had the memory gone back to malloc
    again = output(6)
    assert again.data_ptr() == address != other.data_ptr() and not again.is_shared()
    assert view.eq(1).all() and (array == 2).all() and torch.empty(0).set_(storage).eq(3).all()
