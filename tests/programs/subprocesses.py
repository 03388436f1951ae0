"""A rank and the processes that it starts. The first argument names the scenario."""

import multiprocessing
import os
import subprocess
import sys

import hvd_tf as hvd

JOINS = [sys.executable, __file__, "joins"]
HVDRUN = [sys.executable, "-m", "hvd_tf._launcher.command", "-np", "1"]


def joins(label):
    try:
        hvd.init()
        outcome = f"size {hvd.size()}"
    except RuntimeError as error:
        outcome = str(error)
    os.write(1, f"{label}: {outcome}\n".encode())


def start(command, **options):
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=60, **options)


def parent():
    hvd.init()
    if hvd.rank() == hvd.size() - 1:
        start([*JOINS, "subprocess"])
        start([*JOINS, "with descriptors"], close_fds=False)
        child = multiprocessing.get_context("spawn").Process(target=joins, args=["spawned"])
        child.start()
        child.join()
        start([*HVDRUN, *JOINS, "under hvdrun"])
    os.write(1, f"the job goes on with {hvd.allgather_object(hvd.rank())}\n".encode())


def wrapper():
    """It has not joined the job. Only MPICH's launcher hands down a descriptor."""
    if "PMI_FD" in os.environ:
        start([*JOINS, "cut off"])
    start([*JOINS, "wrapped"], close_fds=False)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
