"""PyTorch, through Horovod's interface and as a back end of ``torch.distributed``."""

import functools

import pytest
import torch
import torch.distributed as dist
from harness import slow_links
from numpy.testing import assert_array_equal
from torch import nn

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp
from versions import data
from versions.cases import REFUSED
from versions.data import HALVES, STEPS, assert_same, own_batches, whole_batches

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
INPUTS = torch.tensor([[1.0, 2.0], [3.0, 5.0]])  # a row for each rank


def build(seed):
    first, second = (nn.Linear(*shape, bias=False) for shape in zip(data.WIDTHS, data.WIDTHS[1:]))
    for layer, kernel in zip((first, second), data.initial_weights(seed)):
        layer.load_state_dict({"weight": torch.from_numpy(kernel.T)})
    model = nn.Sequential(first, nn.Tanh(), second)
    return model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def weights_of(model):
    return [weight.detach().numpy().T.copy() for weight in model.parameters()]


def train(model, optimizer, batches, passes=1):
    for count, batch in enumerate(batches, 1):
        inputs, targets = map(torch.from_numpy, batch)
        (nn.functional.mse_loss(model(inputs), targets) / passes).backward()
        if count % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def distributed(checkpoint=None, **options):
    """The ranks start from different weights."""
    model, optimizer = build(hvd.rank())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    if checkpoint:
        for target, state in zip((model, optimizer), torch.load(checkpoint, weights_only=True)):
            target.load_state_dict(state)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    return model, optimizer


@functools.lru_cache(maxsize=None)
def one_process():
    return train(*build(0), whole_batches())


def collectives(_):
    rank = hvd.rank()
    x = INPUTS[rank].clone().requires_grad_()
    total = hvd.allreduce(x * x, op=hvd.Sum)
    total.sum().backward()
    assert_array_equal(total.detach(), (INPUTS**2).sum(0))
    assert_array_equal(x.grad, 4 * INPUTS[rank])
    assert_array_equal(hvd.allgather(INPUTS[rank, : rank + 1]), [1, 3, 5])
    assert_array_equal(hvd.alltoall(INPUTS[rank]), INPUTS[:, rank])
    assert_array_equal(hvd.reducescatter(INPUTS[rank], op=hvd.Sum), [INPUTS[:, rank].sum()])
    assert_array_equal(hvd.broadcast(INPUTS[rank], 1), INPUTS[1])
    # Large outputs come from a pool, which must not hand out one that is still in use.
    large = [hvd.allreduce(torch.full([2**20], float(i)), op=hvd.Sum) for i in range(3)]
    assert [each.unique().tolist() for each in large] == [[0], [2], [4]]
    address = large.pop().data_ptr()
    assert hvd.allreduce(torch.zeros(2**20)).data_ptr() == address


def loop(_):
    assert_same(train(*distributed(), own_batches()), one_process())


def accumulation(_):
    weights = train(*distributed(backward_passes_per_step=2), own_batches(passes=2), passes=2)
    assert_same(weights, one_process())


def sharding(_):
    assert_same(train(*distributed(sharded=True), own_batches()), one_process())


def check_fewer_bytes(rank, period):
    weights = {name: nn.Parameter(torch.tensor(x)) for name, x in slow_links.start().items()}
    plain = torch.optim.SGD(weights.values(), slow_links.RATE, slow_links.MOMENTUM)
    options = slow_links.options(hvd, rank, period)
    optimizer = hvd.DistributedOptimizer(plain, weights.items(), **options)
    for step in range(STEPS):
        batch = slow_links.batch(step, hvd.rank())
        optimizer.zero_grad()
        sum((x * torch.tensor(batch[name])).sin().sum() for name, x in weights.items()).backward()
        optimizer.step()
    hvd.join()
    actual = {name: weight.detach().numpy() for name, weight in weights.items()}
    slow_links.assert_right(actual, slow_links.expected(range(STEPS), rank, period))


def low_rank(_):
    check_fewer_bytes(slow_links.RANK, 1)


def sync_every(_):
    for rank in (None, slow_links.RANK):
        check_fewer_bytes(rank, 3)


def resuming(folder):
    """A sharded job saves, and an ordinary one goes on. Only rank 0 sees the checkpoint."""
    model, optimizer = distributed(sharded=True)
    train(model, optimizer, own_batches(HALVES[0]))
    path = folder / "checkpoint" if hvd.rank() == 0 else None
    if path:
        torch.save([model.state_dict(), optimizer.state_dict()], path)
    assert_same(train(*distributed(path), own_batches(HALVES[1])), one_process())


def join(_):
    model, optimizer = distributed()
    train(model, optimizer, own_batches(HALVES[0] if hvd.rank() == 0 else range(STEPS)))
    assert hvd.join() == 1
    assert_same(weights_of(model), train(*build(0), data.batches_with_a_join()))


def train_with_ddp(hook=None):
    model, optimizer = build(hvd.rank())
    model = nn.parallel.DistributedDataParallel(model)
    if hook:
        model.register_comm_hook(None, hook)
    return train(model, optimizer, own_batches())


def ddp_hook(folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=hvd.rank())
    try:
        assert_same(train_with_ddp(ddp.allreduce_hook), one_process())
    finally:
        dist.destroy_process_group()


def ddp_backend(_):
    if VERSION < (2, 7):
        with pytest.raises(RuntimeError, match="back end of torch.distributed needs PyTorch 2.7"):
            dist.init_process_group("hvd_tf")
        return REFUSED
    dist.init_process_group("hvd_tf")
    assert_same(train_with_ddp(), one_process())
    check_backends_collectives()


def check_backends_collectives():
    rank = hvd.rank()
    for group in (None, dist.new_group([0, 1])):
        gathered, swapped, block = torch.empty(4), torch.empty(2), torch.empty(1)
        dist.all_gather_into_tensor(gathered, INPUTS[rank], group)
        dist.all_to_all_single(swapped, INPUTS[rank], group=group)
        dist.reduce_scatter_tensor(block, INPUTS[rank], group=group)
        dist.barrier(group)
        assert_array_equal(gathered, INPUTS.flatten())
        assert_array_equal(swapped, INPUTS[:, rank])
        assert_array_equal(block, [INPUTS[:, rank].sum()])
        message = INPUTS[rank].clone()
        (dist.recv if rank else dist.send)(message, 1 - rank, group)
        assert_array_equal(message, INPUTS[0])
