"""Jobs that record a timeline. The first argument names the scenario."""

import os
import signal
import sys
import time

import numpy as np
from harness.arrays import allreduce, start_allreduce

import hvd_tf as hvd

ODD_NAME = '</title><script>alert("é\\\n\x1b[31m")</script>'


def step(slow_rank=None):
    time.sleep(0.005 + 0.06 * (hvd.rank() == slow_rank))
    calls = [start_allreduce(np.ones(10**6, "f"), "big"), start_allreduce(1.0, ODD_NAME)]
    calls += [start_allreduce(1.0) for _ in range(2)]
    for call in calls:
        call.result()
    allreduce(1.0, "loss")


def trains(slow_rank):
    time.sleep(1.5 * (hvd.rank() == 0))  # a slow start, which is not the answer
    for _ in range(40):
        step(int(slow_rank))


def crashes():
    for _ in range(10):
        step()
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL) if hvd.rank() == 0 else step()


def switches(folder):
    hvd.stop_timeline()
    allreduce(1, "before")
    for name, callers in [("everyone", range(hvd.size())), ("root", [0])]:
        if hvd.rank() in callers:
            hvd.start_timeline(f"{folder}/{name}", mark_cycles=True)
        allreduce(1, "edge")
        allreduce(1, name)
        allreduce(1, "edge")
        if hvd.rank() in callers:
            hvd.stop_timeline()
        allreduce(1, "edge")
        allreduce(1, "after")


hvd.init()
globals()[sys.argv[1]](*sys.argv[2:])
