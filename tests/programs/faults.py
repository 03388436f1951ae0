"""Jobs that go wrong, without a framework. The first argument names the scenario."""

import ctypes
import os
import signal
import sys
import threading
import time

import numpy as np
from harness.arrays import allreduce, barrier, start_allreduce

if os.environ.get("IMPORT_MPI4PY_FIRST"):
    import mpi4py.MPI  # noqa: F401

import hvd_tf as hvd
from hvd_tf._core import settings
from hvd_tf._core.binding import library


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def is_last():
    return hvd.rank() == hvd.size() - 1


def refusal():
    try:
        start_allreduce(1)
    except hvd.HorovodInternalError as error:
        return str(error)


def own_mpi_barrier():
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()


def fails(how):
    if not is_last():
        return own_mpi_barrier()
    threading.Thread(target=time.sleep, args=[600]).start()  # Python would wait for it
    say("fault at", time.time())
    if how == "exception":
        raise KeyError("the cause")
    sys.exit(3)


def raises_system_exit():
    if is_last():
        say("fault at", time.time())
        raise SystemExit(3)
    own_mpi_barrier()


def catches_its_own_exit():
    try:
        sys.exit(3)
    except SystemExit as error:
        say("caught", error.code)
    time.sleep(1)
    barrier()
    sys.exit(0)


def finalizes_by_itself():
    from mpi4py import MPI

    MPI.Finalize()
    say("finalized")


def trains(signal_name="", victim=-1):
    for step in range(10**9):
        allreduce(np.ones(300_000, np.float32), "gradient")
        if step == 20:
            say("training")
        if step == 20 and hvd.rank() == int(victim):
            say("fault at", time.time())
            number = getattr(signal, signal_name)
            threading.Timer(0.02, os.kill, [os.getpid(), number]).start()  # in mid-transfer


def waits_for_different_tensors():
    names = [f"layer{i}/{'gamma' if is_last() else 'kernel'}" for i in range(1000)]
    [start_allreduce(1.0, name) for name in names][0].result()


def root_is_busy(seconds):
    if hvd.rank() == 0:
        ctypes.PyDLL(None).sleep(int(seconds))  # holds Python's lock throughout
    say("sum", allreduce(1, "after saving"))
    if hvd.rank() == 0:
        time.sleep(int(seconds))  # while the others wait to exit


def forks():
    for leave in (lambda: os._exit(0), lambda: sys.exit(7)):
        sys.stdout.flush()
        child = os.fork()
        if child == 0:
            say("child:", refusal())
            leave()
        say("child status", os.WEXITSTATUS(os.waitpid(child, 0)[1]))
        assert allreduce(1) == hvd.size()


def restarts():
    for _ in range(5):
        hvd.shutdown()
        hvd.shutdown()
        assert not hvd.is_initialized()
        assert "has not been initialized" in refusal()
        hvd.init()
        hvd.init()
        assert allreduce(1) == hvd.size()
    say("restarted")


def restarts_alone():
    last = is_last()
    hvd.shutdown()
    if not last:
        hvd.init()


def idles():
    def share_of_a_core(action):
        time.sleep(1)
        cpu, wall = time.process_time(), time.monotonic()
        action()
        return (time.process_time() - cpu) / (time.monotonic() - wall)

    idle = share_of_a_core(lambda: time.sleep(5))
    waiting = share_of_a_core(lambda: time.sleep(8 * is_last()) or barrier())
    say("share", max(idle, waiting))


def asks_too_much():
    if hvd.rank() == 0:
        calls = [start_allreduce(1, str(i)) for i in range(65_537)]
        say(calls.pop().exception())
        for call in calls:
            call.cancel()
        assert all(call.exception() and call.status() == library.CANCELLED for call in calls)
    own_mpi_barrier()
    say("then", allreduce(1))


def checks_sums():
    right = (allreduce(np.full(10**6, hvd.rank() + 1)) == sum(range(hvd.size() + 1))).all()
    say("right:", right, "local size:", hvd.local_size())


if __name__ == "__main__":
    settings._DEADLOCK_SECONDS = float(os.environ.get("TEN_MINUTES", 600))
    hvd.init()
    barrier()
    globals()[sys.argv[1]](*sys.argv[2:])
