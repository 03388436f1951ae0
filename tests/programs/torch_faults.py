"""PyTorch jobs, most of which go wrong. The first argument names the scenario."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import init_process_group  # before hvd_tf wraps it

import hvd_tf.torch as hvd
from hvd_tf._core import settings
from hvd_tf.torch import ddp


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def trainer(kind, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if kind == "horovod":
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())
    dist.init_process_group("hvd_tf")
    model = torch.nn.parallel.DistributedDataParallel(model)
    if kind == "hook":
        model.register_comm_hook(None, ddp.allreduce_hook)
    return model, optimizer


def trains(kind, fault):
    model, optimizer = trainer(kind, torch.nn.Linear(300, 300))
    for step in range(20 if fault == "busy" else 10**9):
        if step == 10:
            say("training")
        if step == 10 and hvd.rank() == 1:
            say("fault at", time.time())
            if fault == "finish":
                return
            if fault == "exception":
                raise KeyError("the cause")
            if fault == "busy":
                time.sleep(5)
            if fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, fault))
            if fault == "other":
                hvd.allreduce(torch.ones(1), name="gradient of weights")  # the line in the report
        optimizer.zero_grad()
        model(torch.ones(300)).sum().backward()
        optimizer.step()
    say("trained")


def trains_on_gloo(store):
    dist.init_process_group("gloo", f"file://{store}", rank=hvd.rank(), world_size=hvd.size())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    state = ddp.OptimizerHookState(torch.optim.SGD, 1.0)
    model.register_comm_hook(dist.group.WORLD, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    before = model.module.weight.item()
    model(torch.tensor([hvd.rank() + 1.0])).backward()
    say("matches" if abs(before - model.module.weight.item() - 1.5) < 1e-6 else "differs")
    dist.destroy_process_group()


def starts_twice():
    """Only rank 0 builds an optimizer in the first job."""
    model = torch.nn.Linear(1, 1, bias=False)
    if hvd.rank() == 0:
        trainer("horovod", model)
    hvd.shutdown()
    hvd.init()
    model, optimizer = trainer("horovod", torch.nn.Linear(1, 1, bias=False))
    before = model.weight.item()
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.tensor([hvd.rank() + 1.0])).backward()
        optimizer.step()
    say("matches" if abs(before - model.weight.item() - 0.3) < 1e-6 else "differs")


def states_its_place():
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}  # never used
    ours = dist.init_process_group
    for init, variables in [(init_process_group, {}), (ours, {}), (ours, address)]:
        os.environ.update(variables)
        for rank, size in [(hvd.rank(), 3), (1 - hvd.rank(), 2), (hvd.rank(), 2)]:
            try:
                init("hvd_tf", rank=rank, world_size=size)
            except ValueError as error:
                say(error)
        one = torch.tensor(1)
        dist.all_reduce(one)
        say("sum", one.item())
        dist.destroy_process_group()


def loads_with_workers():
    for batch in torch.utils.data.DataLoader(range(4), num_workers=2):
        say("sum", hvd.allreduce(batch, op=hvd.Sum).item())


settings._DEADLOCK_SECONDS = float(os.environ.get("TEN_MINUTES", 600))
torch.set_num_threads(1)
hvd.init()
globals()[sys.argv[1]](*sys.argv[2:])
