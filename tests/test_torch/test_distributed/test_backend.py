"""The collectives of torch.distributed on the hvd_tf back end."""

import datetime
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness.launch import TESTS, run
from harness.ranks import on
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

import hvd_tf.torch as hvd
from test_torch.models import assert_same_weights, twins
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


def outcomes(group):
    """What a series of calls leaves in their outputs."""
    rank, ranks, ops = dist.get_rank(group), dist.get_process_group_ranks(group), dist.ReduceOp
    mine = torch.arange(6) * 7 % (rank + 3) + 5 * rank
    results = []

    def record(function, output, *arguments, **options):
        function(output, *arguments, group=group, **options)
        results.append((function.__name__, output))

    def zeros(*sizes):
        return [mine.new_zeros(size) for size in sizes]

    for op in (ops.SUM, ops.PRODUCT, ops.MIN, ops.MAX, ops.BAND, ops.BOR, ops.BXOR):
        record(dist.all_reduce, mine.clone(), op)
        record(dist.reduce_scatter, *zeros(2), list(mine.clone().chunk(3)), op)
        record(dist.reduce_scatter_single, *zeros(2), mine.clone(), op)
    record(dist.all_reduce, mine > 8, ops.MAX)
    record(dist.all_reduce, mine > 8)
    record(dist.all_reduce, mine.view(2, 3).clone().t())
    record(dist.broadcast, mine.view([2, 3] if rank else [6]).clone(), ranks[1])
    record(dist.reduce_scatter, *zeros(rank + 1), list(mine.clone().split([1, 2, 3])))
    record(dist.all_gather, zeros(6, 6, 6), mine)
    record(dist.all_gather_single, *zeros(18), mine)
    record(dist.all_gather_coalesced, [zeros(6, 1) for _ in ranks], [mine, mine[:1]])
    record(dist.all_to_all_single, *zeros(6), mine)
    record(dist.all_to_all_single, *zeros(3 * rank + 3), mine, [rank + 1] * 3, [1, 2, 3])
    record(dist.scatter, *zeros(2), list(mine.chunk(3)) if rank == 2 else None, ranks[2])
    gathered = zeros(6, 6, 6) if rank == 1 else None
    dist.gather(mine, gathered, ranks[1], group)
    after, before = ranks[(rank + 1) % 3], ranks[rank - 1]
    sending = dist.isend(mine, after, group)
    (received,) = zeros((3, 2))
    results.append((dist.recv(received, group=group) - before, received, gathered))
    sending.wait()
    sparse = (mine % 3).float().to_sparse()
    dist.all_reduce(sparse, group=group)
    results.append((sparse.is_coalesced(), sparse._indices(), sparse._values()))
    return results + outcomes_of_short_forms(group, mine)


def outcomes_of_short_forms(group, mine):
    rank, most, minute = group.rank(), dist.ReduceOp.MAX, datetime.timedelta(minutes=1)
    a, b, c, d, e = (mine.clone() for _ in range(5))
    everyones, roots, (scattered, reduced, _) = (list(mine.new_zeros(3, 6)) for _ in range(3))
    parts = [mine, mine + 1, mine + 2]
    group.broadcast(a, 1).wait()
    group.reduce(b, 2, op=most).wait()
    group.allreduce(c, op=most, timeout=minute).wait()
    group.allreduce([d], most).wait()
    group.allreduce([e]).wait()
    group.allgather(everyones, mine).wait()
    group.gather(roots if rank == 1 else [], mine, 1).wait()
    group.scatter(scattered, parts if rank == 2 else [], root=2).wait()
    group.reduce_scatter(reduced, parts, most).wait()
    group.barrier(minute).wait()
    return [a, b if rank == 2 else None, c, d, e, everyones, roots, scattered, reduced]


@on(3)
@pytest.mark.parametrize("ranks", [[0, 1, 2], [2, 0, 1]])
def test_a_side_group_on_gloo_gives_the_same_results(ranks):
    start()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ours, gloo = (dist.new_group(ranks, backend=x, sort_ranks=False) for x in ("hvd_tf", "gloo"))
    for actual, expected in zip(outcomes(ours), outcomes(gloo), strict=True):
        assert repr(actual) == repr(expected)


@on("2+1")
def test_a_side_group_on_gloo_across_hosts():
    start()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    pair, x = dist.new_group([1, 2], backend="gloo"), torch.tensor(hvd.rank())
    if hvd.rank():
        dist.all_reduce(x, group=pair)
        assert x == 3


@on(3, "2+1")
def test_messages_match_by_tag_and_group():
    start()
    rank, other = dist.get_rank(), dist.new_group()
    after, before = (rank + 1) % 3, (rank - 1) % 3
    got = torch.zeros(2, 3, dtype=torch.int64)  # whose columns are not contiguous
    early = dist.irecv(got[:, 2], before, other, tag=1).get_future()
    dist.all_reduce(torch.ones(1), group=other, async_op=True).get_future().wait()
    assert not early.done()
    dist.barrier()
    works = [dist.isend(torch.tensor([rank, 2]), after, other, tag=1)]
    works += dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.tensor([rank, 1]), after, tag=1),
            dist.P2POp(dist.isend, torch.tensor([rank, 0]), after, tag=0),
            dist.P2POp(dist.irecv, got[:, 0], before, tag=0),
            dist.P2POp(dist.irecv, got[:, 1], before, tag=1),
        ]
    )
    assert all(work.wait() for work in works) and early.wait()
    assert got.tolist() == [[before] * 3, [0, 1, 2]]
    objects = [{"from": rank}]
    if rank == 0:
        dist.send_object_list(objects, 2)
    elif rank == 2:
        assert dist.recv_object_list(objects, 0) == 0 and objects == [{"from": 0}]


@on(3)
def test_messages_of_different_sizes_fail_on_both_ranks():
    start()
    rank = dist.get_rank()
    if rank < 2:
        with pytest.raises(RuntimeError, match=r"\[2\].*\[3\]|\[3\].*\[2\]"):
            [dist.send, dist.recv][rank](torch.ones(2 + rank), 1 - rank)


@on(3)
def test_a_monitored_barrier_names_who_is_missing():
    start()
    dist.monitored_barrier()
    dist.monitored_barrier(timeout=100.0)
    for present, names_all, words in [
        ([0], True, "Ranks 1, 2"),
        ([0], False, "Rank 1"),
        ([1, 2], False, "Rank 0"),
    ]:
        group = dist.new_group()
        if hvd.rank() in present:
            with pytest.raises(RuntimeError, match=f"{words} failed to pass .* in 50 ms"):
                dist.monitored_barrier(group, datetime.timedelta(milliseconds=50), names_all)
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=100))


@on(3)
def test_a_group_that_is_bound_to_a_device():
    """Without a GPU, init_process_group refuses any device_id before it comes this far."""
    start()
    group = dist.new_group(device_id=torch.device("cuda", 0))
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    assert x == 3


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
def test_a_call_fails_at_the_groups_timeout():
    start()
    group = dist.new_group(timeout=datetime.timedelta(milliseconds=50))
    x = torch.ones(2)
    for rank in range(3):  # each comes alone
        for call in [
            lambda: dist.all_reduce(x, group=group),
            lambda: dist.all_reduce(x, group=group, async_op=True).get_future().wait(),
            lambda: dist.recv(x, group=group),
        ]:
            if hvd.rank() == rank:
                with pytest.raises(RuntimeError, match="timeout of 0.05 s"):
                    call()
        hvd.barrier()
    group.set_timeout(datetime.timedelta(minutes=1))
    dist.all_reduce(x, group=group)
    assert x.tolist() == [3, 3]


@on(3)
def test_checkpoints_that_ask_for_the_groups_devices(tmp_path):
    start()
    model, expected = twins(hvd.rank())[0], twins(0)[0]
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if hvd.rank() else expected.state_dict(), options=options)
    assert_same_weights(model, expected, 0)
    dcp.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
    loaded = twins(7)[0]
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_same_weights(loaded, expected, 0)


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


@on(2)
def test_calls_pair_up_again_after_a_join():
    start()
    for _ in range(2 * hvd.rank()):
        dist.all_reduce(torch.ones(1))
    hvd.join()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2


@on(2)
def test_a_blocking_allreduce_pairs_with_one_that_takes_the_general_path():
    start()
    x = torch.arange(6.0).view(2, 3)
    plain, strided = x.clone(), x.t().contiguous().t()
    given = strided if hvd.rank() else plain
    version = given._version
    dist.all_reduce(given)
    assert torch.equal(given, 2 * x) and given._version > version
    work = dist.all_reduce(given, async_op=bool(hvd.rank()))
    assert (not work or work.wait()) and torch.equal(given, 4 * x)
