"""gpu_torch.py with a CUDA build of PyTorch over the doubles, and a GPU for each rank."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from harness import cuda_on_cpu
from harness.device import counters
from torch.nn.parallel import DistributedDataParallel

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp


def check_resumed_state():
    """On a thread that has chosen no GPU, so that the current one is not rank 1's."""
    weight = torch.nn.Parameter(torch.ones(4, device=hvd.local_rank()))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    if hvd.rank() == 0:
        optimizer.state[weight]["momentum_buffer"] = weight.detach() * 3
    ThreadPoolExecutor().submit(hvd.broadcast_optimizer_state, optimizer, 0).result()
    torch.testing.assert_close(optimizer.state[weight]["momentum_buffer"], weight.detach() * 3)


def check_hooks_over_nccl():
    """DDP runs on PyTorch's own back end, and looks for unused parameters with it in backward."""
    group, before = dist.new_group(backend="nccl"), counters()
    xs = torch.arange(8.0, device="cuda").view(2, 4)
    for hook in ddp.allreduce_hook, ddp.fp16_compress_hook, ddp.bf16_compress_hook:
        layer = torch.nn.Linear(4, 1, device="cuda")
        model = DistributedDataParallel(layer, process_group=group, find_unused_parameters=True)
        model.register_comm_hook(group, hook)
        model(xs[hvd.rank()]).backward()
        torch.testing.assert_close(layer.weight.grad[0], xs.mean(0))
    assert counters()["launches"] == before["launches"], "our engine ran beside PyTorch's NCCL"
    dist.destroy_process_group(group)


hvd.init()
torch.cuda.set_device(hvd.local_rank())
torch.cuda._sleep = cuda_on_cpu.stall
cuda_on_cpu.enable()
sys.argv[1:] = ["cuda"]
runpy.run_module("programs.gpu_torch", run_name="__main__")
check_resumed_state()
check_hooks_over_nccl()
moved = counters()
assert moved["nccl_calls"] and moved["launches"], moved
assert moved["devices_used"] == 1 << hvd.rank(), f"a context on another rank's GPU: {moved}"
print(f"PyTorch {torch.__version__} on GPU {hvd.rank()}: every value is right")
