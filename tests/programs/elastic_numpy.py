"""Elastic training on the engine alone. Each step splits one fixed batch among the ranks present.

It trains until the file "stop" exists. The file "die" makes the next worker that reaches the place
named in it kill itself there.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from harness.arrays import allreduce

import hvd_tf as hvd
from hvd_tf._core.bootstrap import membership
from hvd_tf._core.elastic.run import run
from hvd_tf._core.elastic.state import ObjectState

ROWS, WEIGHTS, MODULUS = 12, 100_003, 1_000_003


def gradient(weights, step, rows):
    """Integers, so that any way of splitting the rows gives the same bits."""
    return sum((weights + step) % (row + 97) for row in rows) + np.zeros_like(weights)


def updated(weights, total):
    return (weights * 3 + total) % MODULUS


def alone(steps):
    weights = np.arange(WEIGHTS)
    for step in range(steps):
        weights = updated(weights, gradient(weights, step, range(ROWS)))
    return weights


def say(event, **fields):
    place = dict(rank=hvd.rank(), size=hvd.size(), slot=hvd.local_rank(), pid=os.getpid())
    print("@" + json.dumps(dict(fields, event=event, time=time.time(), **place)))


def resources():
    """What malloc has handed out, since the resident size also counts what it keeps for reuse."""

    class Usage(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_int * 10)]

    mallinfo, process = ctypes.CDLL(None).mallinfo, psutil.Process()
    mallinfo.restype = Usage
    counts = mallinfo().counts
    shared = Path("/proc/self/maps").read_text().count(" rw-s ")
    return dict(
        heap=counts[4] + counts[7],
        shared=shared,
        threads=process.num_threads(),
        files=process.num_fds(),
    )


def maybe_die(place, rank=None):
    with contextlib.suppress(FileNotFoundError):
        if Path("die").read_text() == f"{place} {hvd.rank() if rank is None else rank}":
            Path("die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)


class State(ObjectState):
    def save(self):
        maybe_die("commit")
        super().save()

    def sync(self):
        maybe_die("sync")
        super().sync()


@run
def train(state, pause):
    is_first = True
    while not allreduce(int(Path("stop").exists()), "stop"):
        own = gradient(state.weights, state.step, range(hvd.rank(), ROWS, hvd.size()))
        state.weights[:] = updated(state.weights, allreduce(own, "gradient"))
        state.step += 1
        state.commit()
        if is_first:
            say("trains", step=state.step, **resources())
        is_first = False
        time.sleep(pause)


def as_member(comm, *args, usual=membership.as_member):
    """Its block starts the engine."""
    with usual(comm, *args) as found:
        maybe_die("start", comm.rank)
        yield found


def main(pause):
    membership.as_member = contextlib.contextmanager(as_member)
    hvd.init()
    is_writer = hvd.rank() == 0
    # As if only rank 0 had loaded a checkpoint.
    state = State(step=0, weights=np.arange(WEIGHTS) * (hvd.rank() == 0))
    state.register_reset_callbacks([lambda: maybe_die("reset")])
    train(state, pause)
    np.save(f"weights{hvd.rank()}", state.weights)
    say("done", step=state.step, is_writer=is_writer)


if __name__ == "__main__":
    main(float(sys.argv[1]))
