"""Restarts on the engine alone, with a hand-over of its own. It trains until "stop" exists."""

import time
from pathlib import Path

import numpy as np
from harness.arrays import allreduce
from programs.elastic_numpy import ROWS, WEIGHTS, gradient, say, updated

import hvd_tf as hvd
from hvd_tf._core.restarts import handover

hvd.init()
say("starts")
received = handover.claim("NumPy")
step, weights = received.snapshot.contents if received else (0, np.arange(WEIGHTS))
first = step
handover.hold(lambda: handover.Snapshot("NumPy", step, f"step {step}", (step, weights)))
while not allreduce(int(Path("stop").exists()), "stop"):
    own = gradient(weights, step, range(hvd.rank(), ROWS, hvd.size()))
    step, weights = step + 1, updated(weights, allreduce(own, "gradient"))
    if step == first + 2:
        handover.note_progress()
        say("trains", step=step)
    time.sleep(0.01)
np.save(f"weights{hvd.rank()}", weights)
say("done", step=step)
