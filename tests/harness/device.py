"""Arrays in device memory, through the CUDA driver: the real one or the double."""

import contextlib
import ctypes
import functools
import os
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from harness.arrays import Call
from hvd_tf._core import gpu

ARENA_BYTES = 2**30
POISON = 0x5A


class Device:
    """Plays the framework: one stream, and one block of memory that is handed out in a ring."""

    def __init__(self):
        self.driver = ctypes.CDLL(gpu.cuda_library())
        self.context, self.stream, self._arena = c_void_p(), c_void_p(), c_void_p()
        assert self.driver.cuInit(0) == 0
        assert self.driver.cuDevicePrimaryCtxRetain(byref(self.context), 0) == 0
        self.call("cuStreamCreateWithPriority", byref(self.stream), 1, 0)
        # Once, because a real cuMemFree waits for NCCL's kernels, which may wait for this rank.
        self.call("cuMemAlloc_v2", byref(self._arena), c_size_t(ARENA_BYTES))
        self._used = 0

    def call(self, name, *arguments):
        self.driver.cuCtxPushCurrent_v2(self.context)
        result = getattr(self.driver, name)(*arguments)
        self.driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        assert result == 0, f"{name} gave error {result}"

    def take(self, size, misalignment=0):
        if os.environ.get("EXACT_DEVICE_ALLOCATIONS"):
            address = c_void_p()
            self.call("cuMemAlloc_v2", byref(address), c_size_t(max(1, size + misalignment)))
            return address.value + misalignment
        start = self._used if self._used + size + 256 < ARENA_BYTES else 0
        self._used = (start + misalignment + size + 255) // 256 * 256
        return self._arena.value + start + misalignment

    def copy(self, to, source, size):
        if size:
            self.call("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), self.stream)

    def stall(self, milliseconds):
        """Keeps the stream busy, as a backward pass would."""
        self.call(
            "cuLaunchHostFunc", self.stream, ctypes.CDLL(None).usleep, c_void_p(milliseconds * 1000)
        )

    @contextlib.contextmanager
    def held(self):
        """Keeps the double's stream busy until the block ends."""
        is_released = ctypes.c_bool(False)
        self.driver.double_hold(self.stream, byref(is_released))
        yield
        is_released.value = True
        self.call("cuStreamSynchronize", self.stream)


device = functools.lru_cache(maxsize=None)(Device)


def counters():
    """What the doubles have done so far."""
    names = ["launches", "nccl_calls", "copies", "device_bytes", "nccl_groups", "nccl_threads"]
    names += ["nccl_bytes", "bytes_to_host", "devices_used"]
    driver = ctypes.CDLL(gpu.cuda_library())
    return dict(zip(names, (ctypes.c_int64 * len(names)).in_dll(driver, "double_counters")))


class Event:
    def __init__(self):
        self._event = c_void_p()
        device().call("cuEventCreate", byref(self._event), 2)
        self.handle = self._event.value

    def order(self):
        """Makes the framework's stream wait for it."""
        device().call("cuStreamWaitEvent", device().stream, self._event, 0)


class DeviceArray:
    def __init__(self, shape, dtype, is_aligned=True):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.nbytes = int(np.prod(shape, dtype=np.int64)) * self.dtype.itemsize
        self.pointer = device().take(self.nbytes, 0 if is_aligned else self.dtype.itemsize)

    def poison(self):
        """Queues what the memory's last or next user might."""
        if self.nbytes:
            size = c_size_t(self.nbytes)
            device().call("cuMemsetD8Async", c_void_p(self.pointer), POISON, size, device().stream)
        return self


def to_device(array, is_aligned=True):
    result = DeviceArray(array.shape, array.dtype, is_aligned)
    result.source = np.array(array, order="C")  # must last until the copy has run
    device().copy(result.pointer, result.source.ctypes.data, result.nbytes)
    return result


def to_host(array):
    result = np.empty(array.shape, array.dtype)
    device().copy(result.ctypes.data, array.pointer, array.nbytes)
    device().call("cuStreamSynchronize", device().stream)
    return result


class DeviceCall(Call):
    def __init__(self, kind, arrays, name="", **options):
        options.setdefault("stream", device().stream)
        self._ends_early = "finished" in options
        super().__init__(kind, arrays, name, on_gpu=True, **options)

    @staticmethod
    def empty(shape, dtype):
        return DeviceArray(shape, dtype).poison()

    @staticmethod
    def address(array):
        return array.pointer

    def result(self):
        outputs = super().result()
        for array in self.inputs:  # the framework reuses an input's memory at once
            if array not in outputs and not self._ends_early:
                array.poison()
        return outputs
