"""gpu_torch.py with a CUDA build of PyTorch over the doubles, and a GPU for each rank."""

import ctypes
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import cuda_on_cpu
from harness.device import counters

import hvd_tf.torch as hvd


def stall(cycles):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    ctypes.CDLL("libcuda.so.1").double_stall(stream, cycles // 10**6)


def check_resumed_state():
    """On a thread that has chosen no GPU, so that the current one is not rank 1's."""
    weight = torch.nn.Parameter(torch.ones(4, device=hvd.local_rank()))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    if hvd.rank() == 0:
        optimizer.state[weight]["momentum_buffer"] = weight.detach() * 3
    ThreadPoolExecutor().submit(hvd.broadcast_optimizer_state, optimizer, 0).result()
    torch.testing.assert_close(optimizer.state[weight]["momentum_buffer"], weight.detach() * 3)


hvd.init()
torch.cuda.set_device(hvd.local_rank())
torch.cuda._sleep = stall
cuda_on_cpu.enable()
sys.argv[1:] = ["cuda"]
runpy.run_module("programs.gpu_torch", run_name="__main__")
check_resumed_state()
moved = counters()
assert moved["nccl_calls"] and moved["launches"], moved
assert moved["devices_used"] == 1 << hvd.rank(), f"a context on another rank's GPU: {moved}"
print(f"PyTorch {torch.__version__} on GPU {hvd.rank()}: every value is right")
