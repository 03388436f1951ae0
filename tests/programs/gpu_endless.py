"""Reduces, and passes a message, on the GPU until a peer is lost."""

import itertools

import numpy as np
from harness.device import DeviceCall, to_device

import hvd_tf as hvd
from hvd_tf._core.binding.library import ALLREDUCE, RECV, SEND

hvd.init()
# Large, so that a peer is most likely lost while NCCL's kernel runs.
values = to_device(np.zeros(2**22, np.float32))
for step in itertools.count():
    DeviceCall(ALLREDUCE, [values], in_place=True).wait()
    DeviceCall([SEND, RECV][hvd.rank()], [values], root=1 - hvd.rank(), in_place=True).wait()
    if step == 0:
        print("running")
