"""The job fails while a collective that ended at its launch is still on the GPU."""

import sys
import threading
import time

import numpy as np
from harness.device import DeviceCall, Event, device, to_device, to_host

import hvd_tf as hvd
from hvd_tf._core.binding import library

hvd.init()
values = to_device(np.ones(2**20, np.float32))
DeviceCall(library.ALLREDUCE, [values], in_place=True).result()  # connects
device().stall(4000 * hvd.rank())  # so that rank 0's NCCL waits for rank 1's
if sys.argv[1] == "xla":
    DeviceCall(library.ALLREDUCE, [values], in_place=True, ends_on_stream=True).result()
else:
    finished = Event()
    DeviceCall(library.ALLREDUCE, [values], in_place=True, finished=finished.handle).result()
    finished.order()
if hvd.rank() == 0:
    threading.Timer(0.2, library.engine().hvdtf_fail, [b"a peer is lost"]).start()
    try:
        device().call("cuStreamSynchronize", device().stream)  # as a checkpoint's copy does
        print("saved", to_host(values)[0])
    except AssertionError as error:
        print("nothing was saved:", error)
time.sleep(60)
