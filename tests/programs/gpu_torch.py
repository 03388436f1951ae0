"""PyTorch's CUDA tensors, against one process. It takes the device, so the CPU can rehearse it."""

import copy
import sys

import torch
import torch.distributed as dist

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp


def check_collectives():
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
        xs = (torch.arange(size * 4000 * size) % 11).view(size, -1, 4).to(device, dtype)
        x, total = xs[rank], xs.sum(0)
        for actual, expected in [
            (hvd.allreduce(x.t(), op=hvd.Sum), total.t()),
            (hvd.allreduce_(x.clone(), op=hvd.Max), xs.amax(0)),
            (hvd.broadcast(x > 5, size - 1), xs[-1] > 5),
            (hvd.allgather(x[: rank + 1]), torch.cat([xs[r, : r + 1] for r in range(size)])),
            (hvd.alltoall(x), xs.chunk(size, 1)[rank].flatten(0, 1)),
            (hvd.reducescatter(x, op=hvd.Sum), total.chunk(size)[rank]),
        ]:
            torch.testing.assert_close(actual, expected)


def check_send_and_receive():
    sent = torch.arange(1000.0, device=device)
    if rank == 0:
        hvd.send(sent, 1)
    elif rank == 1:
        torch.testing.assert_close(hvd.recv(sent.shape, sent.dtype, 0, device=device), sent)


def check_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        handle = hvd.allreduce_async(torch.ones(10**6, device=device), op=hvd.Sum)
        assert hvd.synchronize(handle).eq(size).all()
        torch.cuda._sleep(10**8)
        strided = torch.ones(1000, 2, device=device).t()
        dist.all_reduce(strided, async_op=True).get_future().wait()
        assert strided.eq(size).all()


def check_training(how):
    torch.manual_seed(0)
    data = torch.randn(size, 8, 64, device=device)
    norm = hvd.SyncBatchNorm(32)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), norm, torch.nn.Linear(32, 1)).to(device)
    twin = copy.deepcopy(model)
    twin[1] = torch.nn.BatchNorm1d(32).to(device)
    ours, plain = (torch.optim.SGD(m.parameters(), 0.01, momentum=0.9) for m in (model, twin))
    if how in ("optimizer", "sharded"):
        ours = hvd.DistributedOptimizer(ours, sharded=how == "sharded")
        hvd.broadcast_parameters(model.state_dict(), 0)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if how == "fused":
        state = ddp.OptimizerHookState(torch.optim.SGD, 0.01, momentum=0.9)
        model.register_comm_hook(None, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    for _ in range(4):
        for each, optimizer, x in [(model, ours, data[rank]), (twin, plain, data.flatten(0, 1))]:
            optimizer.zero_grad()
            each(x).square().mean().backward()
            if how != "fused" or each is twin:
                optimizer.step()
    if how == "sharded":
        states = [each.state_dict()["state"] for each in (ours, plain)]
        torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    hvd.broadcast_optimizer_state(ours, 0)
    hvd.check_replicas(model)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), atol=1e-4, rtol=0)


device = torch.device(sys.argv[1])
if device.type == "cuda":
    device = torch.device("cuda", torch.cuda.current_device())
dist.init_process_group("hvd_tf", device_id=device if device.type == "cuda" else None)
rank, size = hvd.rank(), hvd.size()
check_collectives()
check_send_and_receive()
if device.type == "cuda":
    check_a_side_stream()
for how in ("optimizer", "sharded", "ddp", "fused"):
    check_training(how)
print("every value is right")
