"""Reduces on the GPU until a peer is lost."""

import numpy as np
from harness.device import DeviceCall, to_device

import hvd_tf as hvd
from hvd_tf._core.binding.library import ALLREDUCE

hvd.init()
# Large, so that a peer is most likely lost while NCCL's kernel runs.
values = to_device(np.zeros(2**22, np.float32))
DeviceCall(ALLREDUCE, [values], in_place=True).result()
print("running")
while True:
    DeviceCall(ALLREDUCE, [values], in_place=True).result()
