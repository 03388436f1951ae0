"""PyTorch's CUDA tensors, against one process. It takes the device, so the CPU can rehearse it."""

import contextlib
import copy
import gc
import sys
import warnings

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
    """Round a ring. Every rank sends first, and takes the tags in the other order."""
    xs = torch.arange(size * 2 * 10**6, device=device).view(size, 2, 1000, -1)
    left, right = (rank - 1) % size, (rank + 1) % size
    received = torch.zeros_like(xs[0]).transpose(1, 2)
    calls = [dist.P2POp(dist.isend, xs[rank, tag].t(), right, tag=tag) for tag in (0, 1)]
    calls += [dist.P2POp(dist.irecv, received[tag], left, tag=tag) for tag in (1, 0)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    torch.testing.assert_close(received, xs[left].transpose(1, 2))
    sending = dist.isend(xs[rank], right)
    whole = torch.zeros_like(xs[0], device=device if rank else "cpu")
    assert dist.recv(whole) == left and sending.wait()
    torch.testing.assert_close(whole, xs[left], check_device=False)


def check_a_pipeline():
    """Two stages, with a collective between the micro-batches."""
    torch.manual_seed(0)
    data = torch.randn(3, 8, 16, device=device)
    stages = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 1)).to(device)
    twin = copy.deepcopy(stages)
    for x in data:
        total = hvd.allreduce_async(x, op=hvd.Sum)
        if rank == 0:
            hvd.send(stages[0](x), 1).backward()
        else:
            hidden = hvd.recv([8, 32], x.dtype, 0, device=device, requires_grad=True)
            stages[1](hidden).square().sum().backward()
        twin(x).square().sum().backward()
        torch.testing.assert_close(hvd.synchronize(total), x * size)
    torch.testing.assert_close(stages[rank].weight.grad, twin[rank].weight.grad)


def check_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        handle = hvd.allreduce_async(torch.ones(10**6, device=device), op=hvd.Sum)
        assert hvd.synchronize(handle).eq(size).all()
        torch.cuda._sleep(10**8)
        strided = torch.ones(1000, 2, device=device).t()
        dist.all_reduce(strided, async_op=True).get_future().wait()
        assert strided.eq(size).all()
        late, own = torch.zeros(1000, device=device), torch.full([1000], rank + 1.0, device=device)
        torch.cuda._sleep(10**8)
        late.copy_(own)
        dist.send(late, 1) if rank == 0 else dist.recv(late, 0)
        assert late.eq(1).all()


@contextlib.contextmanager
def held():
    """Fails unless the block ends while the GPU is still busy with earlier work."""
    torch.cuda._sleep(6 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    yield
    assert not busy.query(), "the host waited for the GPU"


def check_that_waits_return():
    x = torch.full([1000], rank + 1.0, device=device)
    hvd.allgather(hvd.allreduce(x))  # CUDA may wait for the device when it loads a kernel
    with held():
        handle = hvd.allreduce_async(x, op=hvd.Sum)
        assert not hvd.poll(handle)
        total, rows = hvd.synchronize(handle), hvd.allgather(x)
        work = dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert not work.is_completed()
    assert total.eq(3).all() and x.eq(3).all() and rows.sum() == 3000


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
    # The ninth step comes after the optimizer's check of its replicas.
    for step in range(9):
        for each, optimizer, x in [(model, ours, data[rank]), (twin, plain, data.flatten(0, 1))]:
            with held() if step == 4 and each is model and has_nccl else contextlib.nullcontext():
                optimizer.zero_grad()
                each(x).square().mean().backward()
                if how != "fused" or each is twin:
                    optimizer.step()
        if how == "sharded" and step % 3 == rank:  # alone, while the peer goes on
            states = [each.state_dict()["state"] for each in (ours, plain)]
            torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    hvd.broadcast_optimizer_state(ours, 0)
    hvd.check_replicas(model)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), atol=1e-4, rtol=0)


def check_compiling(how):
    """A whole step. Dynamo and AOTAutograd run; Inductor would need Triton, and a minute."""
    torch.manual_seed(0)
    data = torch.randn(size, 8, 16, device=device)
    model = torch.nn.Sequential(torch.nn.Linear(16, 4), torch.nn.Tanh()).to(device)
    twin, graphs = copy.deepcopy(model), []
    ours, plain = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin))
    if how == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        ours = hvd.DistributedOptimizer(ours)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(step, backend=backend)
    for _ in range(3):
        compiled(model, ours, data[rank])
        step(twin, plain, data.flatten(0, 1))
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), atol=1e-4, rtol=0)
    assert graphs, "nothing was compiled"


def check_the_repair_of_replicas():
    weight = torch.nn.Parameter(torch.full([5000], float(rank), device=device))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("weight", weight)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(16):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
    assert weight.eq(-16).all()
    assert rank or sum("replicas differed" in str(each.message) for each in caught) == 1


def check_fewer_bytes(sync_every):
    """The gradient has rank 1, so nothing is lost."""
    grad = torch.outer(torch.arange(30.0), torch.arange(20.0) / 16).to(device)
    weight = torch.nn.Parameter(torch.zeros_like(grad))
    options = dict(compression=hvd.Compression.low_rank(2), sync_every=sync_every)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), **options)
    for _ in range(7):
        optimizer.zero_grad()
        (weight * grad * (rank + 1)).sum().backward()
        optimizer.step()
    hvd.join()
    torch.testing.assert_close(weight.detach(), -7 * (size + 1) / 2 * grad, atol=1e-2, rtol=1e-2)


def check_saving_after_a_peer_has_finished():
    weight = torch.nn.Parameter(torch.zeros(5000, device=device))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1, 0.5), sharded=True)
    for _ in range(2):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    if rank:
        del optimizer
        gc.collect()
    hvd.barrier()
    assert rank or optimizer.state_dict()["state"][0]["momentum_buffer"].eq(1.5).all()


device = torch.device(sys.argv[1])
has_nccl = device.type == "cuda" and sys.argv[2:] != ["staged"]
if device.type == "cuda":
    device = torch.device("cuda", torch.cuda.current_device())
dist.init_process_group("hvd_tf", device_id=device if device.type == "cuda" else None)
rank, size = hvd.rank(), hvd.size()
if sys.argv[2:] == ["compiled"]:
    for how in ("optimizer", "ddp"):
        check_compiling(how)
    print("every value is right")
    sys.exit()
check_collectives()
check_send_and_receive()
check_a_pipeline()
if device.type == "cuda":
    check_a_side_stream()
if has_nccl:
    check_that_waits_return()
check_the_repair_of_replicas()
check_saving_after_a_peer_has_finished()
for sync_every in (1, 3):
    check_fewer_bytes(sync_every)
for how in ("optimizer", "sharded", "ddp", "fused"):
    check_training(how)
print("every value is right")
