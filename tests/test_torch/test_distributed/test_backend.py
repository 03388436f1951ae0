"""The collectives of torch.distributed on the hvd_tf back end."""

import datetime
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from harness.launch import TESTS, run
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_distributed.test_ddp import start


@on(3, "2+1")
def test_the_collectives_of_torch_distributed():
    start()
    rank = dist.get_rank()
    assert (rank, dist.get_world_size(), dist.get_backend()) == (hvd.rank(), 3, "hvd_tf")
    table = torch.arange(9.0).view(3, 3)

    def after(function, *arguments, **options):
        target = table[rank].clone()
        function(target, *arguments, **options)
        return target

    assert after(dist.all_reduce).equal(table.sum(0))
    assert after(dist.all_reduce, dist.ReduceOp.AVG).equal(table.mean(0))
    assert after(dist.broadcast, 2).equal(table[2])
    assert after(dist.reduce, 1, dist.ReduceOp.MAX).equal(table[2 if rank == 1 else rank])
    assert after(dist.all_to_all_single, table[rank]).equal(table[:, rank])
    assert after(dist.reduce_scatter, list(table * rank)).equal(table[rank] * 3)
    assert after(dist.scatter, list(-table) if rank == 0 else None).equal(-table[rank])
    for gather in [
        lambda out: dist.all_gather(list(out), table[rank]),
        lambda out: dist.all_gather_into_tensor(out, table[rank]),
        lambda out: dist.all_gather(list(out), table[rank], async_op=True).get_future().wait(),
    ]:
        gathered = torch.zeros(3, 3)
        gather(gathered)
        assert gathered.equal(table)
    objects = [None] * 3
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["", "x", "xx"]
    ends = dist.new_group([0, 2])
    if rank != 1:
        assert after(dist.all_reduce, group=ends).equal(table[0] + table[2])
    dist.barrier()
    with pytest.raises(NotImplementedError, match="send and recv"):
        dist.send(table, (rank + 1) % 3)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on(3)
def test_a_wait_that_times_out_can_be_repeated():
    start()
    x = torch.ones(2)
    if hvd.rank() == 0:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match="timeout of 0.05 s"):
            work.wait(datetime.timedelta(milliseconds=50))
    hvd.barrier()
    work = work if hvd.rank() == 0 else dist.all_reduce(x, async_op=True)
    assert work.wait(datetime.timedelta(seconds=60)) and x.tolist() == [3, 3]


@on(3)
def test_calls_that_nobody_waits_for_are_delivered_and_released():
    start()
    for then_barrier in (False, True):
        mine, gathered = torch.tensor([hvd.rank() + 1.0]), torch.zeros(3)
        dist.all_gather_into_tensor(gathered, mine, async_op=True)
        if then_barrier:
            dist.barrier()
        else:
            eventually(gathered.all)
        assert gathered.tolist() == [1, 2, 3]
    references = [weakref.ref(gathered), weakref.ref(mine)]
    dist.all_reduce(mine, async_op=True)
    del mine, gathered
    eventually(lambda: not any(reference() is not None for reference in references))


@on(3)
def test_a_callback_may_wait_for_a_later_future():
    start()
    if hvd.rank() != 0:
        hvd.barrier()  # so that rank 0 adds its callback before anything is done
    first, second = (dist.all_reduce(torch.tensor(k), async_op=True).get_future() for k in (1, 10))
    total = first.then(lambda done: done.value()[0] + second.wait()[0])
    if hvd.rank() == 0:
        hvd.barrier()
    assert total.wait() == 33


@on(3)
def test_a_split_past_32_bits_is_refused():
    start()
    with pytest.raises(ValueError, match=str(2**32 + 1)):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], [2**32 + 1, 1, 1])


def test_a_stated_rank_or_size_must_be_ours():
    output = run(2, [TESTS / "programs" / "torch_faults.py", "states_its_place"])
    assert output.count("rank=1 and world_size=3, but under MPI this process is rank 1 of 2") == 3
    assert output.count("rank=1 and world_size=2, but under MPI this process is rank 0 of 2") == 3
    assert output.count("sum 2") == 6
