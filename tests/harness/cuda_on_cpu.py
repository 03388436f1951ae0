"""Lets a CUDA build of PyTorch compute over the doubles, which cannot run its kernels.

Its allocator, streams, events, copies and autograd threads stay the real ones. Only an op that
would launch a kernel waits for its stream, and then runs on the CPU in the double's memory. While
a stream is stalled, ops are queued behind the stall instead, as kernels would be.
"""

import ctypes
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE_BIT = 1 << 60  # as in tests/gpu/double.h
NO_KERNEL = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
NO_KERNEL |= {"record_stream", "set_", "resize_", "_local_scalar_dense", "is_pinned", "_lazy_clone"}


def _is_cuda(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def _on_cpu(value):
    if not _is_cuda(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr() - DEVICE_BIT)
    flat = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(flat, *layout)


_stalled_until = None  # an event
_queued = []  # ctypes callbacks, which must outlive their turn


def stall(cycles):
    """In place of torch.cuda._sleep."""
    global _stalled_until
    stream = torch.cuda.current_stream()
    ctypes.CDLL("libcuda.so.1").double_stall(ctypes.c_void_p(stream.cuda_stream), cycles // 10**6)
    _stalled_until = stream.record_event()


def _queue(op, args, kwargs, device):
    """Gives the op's outputs now, and computes them in the stream's order."""
    originals = {}

    def to_meta(value):
        if not _is_cuda(value):
            return value
        if isinstance(value, torch.device):
            return torch.device("meta")
        meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        originals[id(meta)] = value
        return meta

    def allocate(value):
        if not isinstance(value, torch.Tensor) or id(value) in originals:
            return originals.get(id(value), value)
        return torch.empty_like(value, device=device)

    meta_args, meta_kwargs = tree_map(to_meta, (args, kwargs))
    outputs = tree_map(allocate, op(*meta_args, **meta_kwargs))
    cpu_args, cpu_kwargs, cpu_outputs = tree_map(_on_cpu, (args, kwargs, outputs))

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def compute(_):
        for to, result in zip(tree_leaves(cpu_outputs), tree_leaves(op(*cpu_args, **cpu_kwargs))):
            if to is not None:
                to.copy_(result)

    _queued.append(compute)
    stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
    ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, compute, None)
    return outputs


def _is_plain_copy(to, source, *_):
    alike = (to.dtype, to.shape) == (source.dtype, source.shape)
    return alike and to.is_contiguous() and source.is_contiguous()


class CudaOnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        on_gpu = [value for value in tree_leaves((args, kwargs)) if _is_cuda(value)]
        needs_no_kernel = op.namespace != "aten" or op.is_view or name in NO_KERNEL
        if not on_gpu or needs_no_kernel or (name == "copy_" and _is_plain_copy(*args)):
            return op(*args, **kwargs)
        device = kwargs.get("device") or getattr(on_gpu[0], "device", on_gpu[0])
        if device.type == "cuda" and _stalled_until and not _stalled_until.query():
            return _queue(op, args, kwargs, device)
        torch.cuda.current_stream(getattr(on_gpu[0], "device", on_gpu[0])).synchronize()
        originals = {}

        def lower(value):
            lowered = _on_cpu(value)
            originals[id(lowered)] = value
            return lowered

        def lift(value):
            if not isinstance(value, torch.Tensor) or id(value) in originals:
                return originals.get(id(value), value)
            if device.type == "cpu":
                return value
            result = torch.empty_like(value, device=device)
            _on_cpu(result).copy_(value)
            return result

        lowered_args, lowered_kwargs = tree_map(lower, (args, kwargs))
        return tree_map(lift, op(*lowered_args, **lowered_kwargs))


def enable():
    """For this thread and for each that Python starts later. Autograd passes it on to its own."""
    usual_run = threading.Thread.run

    def run(thread):
        with CudaOnCpu():
            usual_run(thread)

    threading.Thread.run = run
    torch.backends.cudnn.enabled = False
    CudaOnCpu().__enter__()
