"""The job fails, or a peer freezes, while a collective that ended early is still on the GPU."""

import os
import signal
import sys
import threading
import time

import numpy as np
from harness.arrays import barrier
from harness.device import DeviceCall, Event, device, to_device, to_host

import hvd_tf as hvd
from hvd_tf._core.binding import library

caller, fault = sys.argv[1:]
hvd.init()
values = to_device(np.ones(2**20, np.float32))
DeviceCall(library.ALLREDUCE, [values], in_place=True).result()  # connects
device().stall(20_000 * hvd.rank())  # so that rank 0's NCCL waits for rank 1's
if caller == "xla":
    DeviceCall(library.ALLREDUCE, [values], "sum", in_place=True, ends_on_stream=True).result()
else:
    finished = Event()
    DeviceCall(library.ALLREDUCE, [values], "sum", in_place=True, finished=finished.handle).result()
    finished.order()
barrier()
if hvd.rank() == 0:
    if fault == "fails":
        threading.Timer(0.2, library.engine().hvdtf_fail, [b"a peer is lost"]).start()
    try:
        print("saved", to_host(values)[0])
    except AssertionError as error:
        print("nothing was saved:", error)
elif fault == "freezes":
    os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(60)
