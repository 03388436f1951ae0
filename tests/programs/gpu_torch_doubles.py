"""gpu_torch.py with a CUDA build of PyTorch over the doubles, and a GPU for each rank."""

import ctypes
import runpy
import sys

import torch
from harness import cuda_on_cpu
from harness.device import counters

import hvd_tf.torch as hvd


def stall(cycles):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    ctypes.CDLL("libcuda.so.1").double_stall(stream, cycles // 10**6)


hvd.init()
torch.cuda.set_device(hvd.local_rank())
torch.cuda._sleep = stall
cuda_on_cpu.enable()
sys.argv[1:] = ["cuda"]
runpy.run_module("programs.gpu_torch", run_name="__main__")
moved = counters()
assert moved["nccl_calls"] and moved["launches"], moved
assert moved["devices_used"] == 1 << hvd.rank(), f"a context on another rank's GPU: {moved}"
print(f"PyTorch {torch.__version__} on GPU {hvd.rank()}: every value is right")
