"""Times ResNet-50's gradients on the GPU. Rank 0 prints milliseconds per round, as JSON."""

import ctypes
import json
import statistics
import sys
import time
from ctypes import c_size_t, c_void_p

import numpy as np
from harness.arrays import barrier
from harness.device import DeviceArray, device, to_device, to_host
from harness.launch import ROOT

import hvd_tf as hvd
from hvd_tf._core import gpu
from hvd_tf._core.bootstrap import mpi

sys.path.append(str(ROOT / "scripts" / "bench"))
import resnet  # noqa: E402

library, (rounds, repeats, shrink) = sys.argv[1], map(int, sys.argv[2:])
hvd.init()
rig = ctypes.CDLL(library)
counts = [max(4, int(np.prod(shape)) // shrink) for shape in resnet.gradient_shapes()]
values = (np.arange(sum(counts)) % 251).astype(np.float32)
inputs, outputs = to_device(values), DeviceArray(values.shape, values.dtype)

device().driver.cuCtxPushCurrent_v2(device().context)
paths = [gpu.cuda_library().encode(), gpu.nccl_library().encode(), gpu.PACK_KERNEL.read_bytes()]
unique_id = ctypes.create_string_buffer(128)
rig.open_rig(*paths, device().stream, None if hvd.rank() else unique_id)
mpi.start().COMM_WORLD.Bcast([unique_id, mpi.start().BYTE])
rig.connect_rig(unique_id, hvd.size(), hvd.rank())
for start, count in zip((np.cumsum([0, *counts]) * 4).tolist(), counts):
    places = c_void_p(inputs.pointer + start), c_void_p(outputs.pointer + start)
    rig.add_tensor(*places, c_size_t(count * 4))

factors = {"copy": 1, "packing": 1, "bare_nccl": hvd.size(), "engine": hvd.size()}
for name, factor in factors.items():
    to_host(outputs.poison())
    getattr(rig, f"run_{name}")(1)
    assert (to_host(outputs) == values * factor).all(), f"{name} gave wrong values"
times = {name: [] for name in factors}
for _ in range(repeats):
    for name in factors:
        barrier()
        start = time.perf_counter()
        getattr(rig, f"run_{name}")(rounds)
        times[name].append((time.perf_counter() - start) / rounds * 1000)
if hvd.rank() == 0:
    print(json.dumps({name: statistics.median(each) for name, each in times.items()}))
