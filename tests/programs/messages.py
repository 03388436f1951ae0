"""Jobs in which send and receive meet an exit, a stall or a fault. The argument is the scenario."""

import os
import sys
import time

import numpy as np
from harness.arrays import allreduce, barrier, recv, send, start_recv, start_send

import hvd_tf as hvd
from hvd_tf._core.binding import library

LARGE = np.arange(500_000)


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def ranks_leave():
    """Each round ends with requests in flight, which the next must not see."""
    for round_ in range(3):
        rank = hvd.rank()
        if rank == 1:  # leaves first
            abandoned = [start_send(-1, 0, "stale"), start_send(LARGE, 2, "stale")]
            abandoned.append(start_recv(0, 0, "never"))
            send(round_, 0, "last words")
        else:
            waiting = [start_recv(0, 1, "never"), start_send(LARGE, 1, "unwanted")]
            assert rank == 2 or recv(0, 1, "last words") == round_
            for call in waiting:
                assert "rank 1 on" in str(call.exception()) and call.status() == library.ENDED
            assert "rank 1 on" in str(start_recv(0, 1, "stale").exception())
            send(LARGE + round_, 2) if rank == 0 else say("right", (recv(LARGE, 0) - LARGE).mean())
            if rank == 2:
                say(start_recv(0, library.ANY_SOURCE, "stale").exception())
        hvd.shutdown()
        if rank == 1:
            assert [call.status() for call in abandoned] == [library.ENDED] * 3
        hvd.init()
    # Rank 2 asks a rank that left before the two had exchanged anything.
    if hvd.rank() == 2:
        time.sleep(0.3)
        say(start_recv(0, 0, "late").exception())
        say(start_send(0, 1, "late").exception())


def stalls():
    if hvd.rank() == 0:
        [start_send(1, 2, "hidden") for _ in range(3)][0].result()
    elif hvd.rank() == 1:
        recv(1, library.ANY_SOURCE, "orders")
    else:
        recv(1, 0, "hiden")


def meets_a_fault():
    from programs.gpu_doubles import trains

    other = 1 - hvd.rank()
    waiting = [start_send(LARGE, other, "one"), start_recv(LARGE, other, "another")]
    trains()  # until NCCL fails
    for call in [*waiting, start_send(1, other)]:
        say("message failed:", call.exception())
    time.sleep(60)  # the first rank to exit would end the other


def waits_quietly():
    cpu, wall = time.process_time(), time.monotonic()
    if hvd.rank() == 0:
        time.sleep(4)
    send(1, 1) if hvd.rank() == 0 else recv(1, 0)
    say("share", (time.process_time() - cpu) / (time.monotonic() - wall))


def is_recorded():
    for _ in range(5):
        if hvd.rank() < 2:
            send(LARGE, 1, "x") if hvd.rank() == 0 else recv(LARGE, library.ANY_SOURCE, "x")
        allreduce(1, "x")


if __name__ == "__main__":
    hvd.init()
    barrier()
    globals()[sys.argv[1]]()
