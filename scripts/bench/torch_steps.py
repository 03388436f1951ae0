"""Times PyTorch under mpirun. Usage: torch_steps.py hvd_tf|ddp|hook|fused|gloo|none|ray CASE..."""

import functools
import os
import sys
import tempfile
from typing import Any, Dict, Sequence

import cases
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp

RATE = 0.001
ADAM = "Adam"
IS_VIEW = "BUCKET_VIEW" in os.environ


def allreduces(who: str, name: str, comm: Any) -> None:
    shapes = cases.TABLE[name][0] if name == cases.RESNET else [(cases.TORCH_SIZES[name],)]
    starts = [torch.from_numpy(cases.pattern(s, i) + comm.rank) for i, s in enumerate(shapes)]
    tensors = list(map(torch.zeros_like, starts))  # which summing in place keeps finite

    def step() -> None:
        if who != "hvd_tf":
            dist.all_reduce(tensors[0])
        elif len(tensors) == 1:
            hvd.allreduce_(tensors[0], op=hvd.Sum)
        else:
            for handle in [hvd.allreduce_async_(tensor, op=hvd.Sum) for tensor in tensors]:
                hvd.synchronize(handle)

    cases.take_turns(name, step, comm)
    tensors = starts
    step()
    for index, tensor in enumerate(tensors):
        expected = cases.pattern(shapes[index], index) * comm.size + sum(range(comm.size))
        cases.require(np.array_equal(tensor.numpy(), expected), name)


def messages(who: str, name: str, comm: Any) -> None:
    """A step is a round trip."""
    sent = torch.from_numpy(cases.pattern((cases.MESSAGES[name],)))
    tensor, peer = sent.clone() * (comm.rank == 0), 1 - comm.rank

    def step() -> None:
        nonlocal tensor
        for sender in 0, 1:
            if comm.rank == sender:
                (hvd if who == "hvd_tf" else dist).send(tensor, peer)
            elif who != "hvd_tf":
                dist.recv(tensor, peer)
            else:
                tensor = hvd.recv(sent.shape, sent.dtype, peer)

    cases.take_turns(name, step, comm)
    cases.require(torch.equal(tensor, sent), name)


def dense_model() -> Any:
    torch.manual_seed(0)
    pairs = zip(cases.WIDTHS, cases.WIDTHS[1:])
    layers = [layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


def batch_of(ranks: Sequence[int]) -> Any:
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*map(cases.batch, ranks))]


def with_ddp(model: Any) -> Any:
    bucket = int(os.environ.get("BUCKET_MIB", 25))
    return DistributedDataParallel(model, gradient_as_bucket_view=IS_VIEW, bucket_cap_mb=bucket)


def adam(who: str, comm: Any) -> None:
    model, alone = dense_model(), dense_model()
    settings: Any = dict(lr=RATE, eps=1e-4, fused="FUSED" in os.environ or None)
    optimizer: Any = torch.optim.Adam(model.parameters(), **settings)
    if who == "hvd_tf":
        optimizer = hvd.DistributedOptimizer(optimizer, sharded="SHARDED" in os.environ)
    elif who == "gloo":
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.Adam,
            parameters_as_bucket_view="WEIGHT_VIEW" in os.environ,
            **settings,
        )
        model = with_ddp(model)

    def step(model: Any, optimizer: Any, x: Any, labels: Any) -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), labels).backward()
        optimizer.step()

    own_step = functools.partial(step, model, optimizer, *batch_of([comm.rank]))
    own_step()
    whole = batch_of([comm.rank] if who == "none" else range(comm.size))
    step(alone, torch.optim.Adam(alone.parameters(), **settings), *whole)
    for actual, expected in zip(model.parameters(), alone.parameters()):
        cases.require(torch.allclose(actual, expected, atol=1e-5), ADAM)
    cases.take_turns(ADAM, own_step, comm)


def training(who: str, comm: Any) -> None:
    model, alone = dense_model(), dense_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    if who == "hvd_tf":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif who != "none":
        model = with_ddp(model)
    if who == "hook":
        model.register_comm_hook(None, ddp.allreduce_hook)
    if who == "fused":
        state = ddp.OptimizerHookState(torch.optim.SGD, RATE)
        model.register_comm_hook(None, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    x, labels = batch_of([comm.rank])

    def step() -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), labels).backward()
        if who != "fused":
            optimizer.step()

    step()
    whole = batch_of([comm.rank] if who == "none" else range(comm.size))
    cross_entropy(alone(whole[0]), whole[1]).backward()
    for actual, expected in zip(model.parameters(), alone.parameters()):
        cases.require(torch.allclose(actual.grad, expected.grad, atol=1e-5), cases.TRAINING)
    cases.take_turns(cases.TRAINING, step, comm)


def measure(who: str, names: Sequence[str]) -> None:
    if who != "gloo":
        hvd.init()
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    torch.set_num_threads(1)  # a core for each rank, as torchrun sets it
    if who == "gloo":
        store = comm.bcast(tempfile.mktemp())
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", rank=comm.rank, world_size=comm.size)
    elif who in ("ddp", "hook", "fused"):
        dist.init_process_group("hvd_tf")
    steps: Dict[str, Any] = {cases.TRAINING: training, ADAM: adam}
    for name in names:
        if name in steps:
            steps[name](who, comm)
        else:
            (messages if name in cases.MESSAGES else allreduces)(who, name, comm)
    if dist.is_initialized():
        dist.destroy_process_group()


def under_ray(names: Sequence[str]) -> None:
    from harness import cluster

    from hvd_tf.ray import RayExecutor

    with cluster.running(dict(num_cpus=2)) as (address, _):
        cluster.connect(address)
        executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
        executor.start()
        executor.run(measure, ["hvd_tf", names])
        executor.shutdown()


if __name__ == "__main__":
    who, *names = sys.argv[1:]
    under_ray(names) if who == "ray" else measure(who, names)
