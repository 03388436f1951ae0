"""Scenarios that need the doubles' counters, stalls or faults. The argument names one."""

import sys
import time

import numpy as np
from harness.arrays import Call, allreduce, barrier, start_allreduce
from harness.device import DeviceCall, device, to_device, to_host

import hvd_tf as hvd
from hvd_tf._core.binding.library import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def ones(count):
    return to_device(np.ones(count, np.float32))


def late_input():
    """The framework is still computing the input, and frees it as soon as it may."""
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    device().stall(300)
    call = DeviceCall(ALLREDUCE, [ones(1000)])
    (total,) = call.result()
    say("right" if (to_host(total) == hvd.size()).all() else "wrong")


def late_peer():
    """Rank 0's GPU is idle, but NCCL cannot finish until rank 1's is."""
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    device().stall(300 * hvd.rank())
    call = DeviceCall(ALLREDUCE, [ones(2**20)])  # keeps the host's copy of the input alive
    (total,) = call.result()
    say("right" if (to_host(total) == hvd.size()).all() else "wrong")


def late_output():
    """The memory of a gathered output is still in use when the framework hands it over."""

    class Busy(DeviceCall):
        def empty(self, shape, dtype):
            device().stall(300)
            return super().empty(shape, dtype)

    (rows,) = Busy(ALLGATHER, [ones(1000)]).result()
    say("right" if (to_host(rows) == 1).all() else "wrong")


def counts():
    def cost(kind, arrays, **options):
        before = device().counters()
        DeviceCall(kind, arrays, **options).result()
        return [device().counters()[name] - before[name] for name in before]

    device()
    say("first", cost(ALLREDUCE, [ones(1)])[3] // 2**20, "MiB")
    small = dict(op=hvd.Average, pre=2, wire="float16")
    say("small", cost(ALLREDUCE, [ones(1000) for _ in range(161)], **small))
    say("large", cost(ALLREDUCE, [ones(2**20) for _ in range(3)]))
    say("broadcast", cost(BROADCAST, [ones(1000) for _ in range(161)])[1:])
    held = device().counters()["device_bytes"]
    barrier()
    hvd.shutdown()
    say("freed", (held - device().counters()["device_bytes"]) // 2**20, "MiB")


def overlaps():
    """A collective that waits for the GPU holds up neither its caller nor those on the CPU."""
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    device().stall(1500)
    waiting = DeviceCall(ALLREDUCE, [ones(1)])
    say("sum", allreduce(1), "while waiting:", not waiting.is_done())
    waiting.result()


def disagrees():
    mine = np.ones(1, np.float32)
    call = DeviceCall(ALLREDUCE, [ones(1)], "w") if hvd.rank() else start_allreduce(mine, "w")
    say(call.exception())
    say("then", to_host(DeviceCall(ALLREDUCE, [ones(1)]).result()[0])[0])


def fails_during_alltoall():
    """An NCCL error fails rank 0's alltoall before rank 1, which is slow, has sent its block."""
    pair = hvd.add_process_set([0, 1])
    outputs = []

    class Slow(Call):
        @staticmethod
        def empty(shape, dtype):
            outputs.append(np.zeros(shape, dtype))
            time.sleep(4 * hvd.rank())
            return outputs[0]

    if pair.included():
        call = Slow(ALLTOALL, [np.ones(2000)], splits=[1000] * 2, process_set=pair.process_set_id)
        while not outputs:
            time.sleep(0.01)
    trains()
    if hvd.rank() == 0:
        assert call.exception()
        outputs[0].fill(0)
        time.sleep(6)
        say("the output was", "overwritten" if outputs[0].any() else "left alone")
    else:
        time.sleep(8)


def trains():
    while True:
        error = DeviceCall(ALLREDUCE, [ones(1000)]).exception()
        if error:
            return say("raised:", error)


if __name__ == "__main__":
    hvd.init(process_sets="dynamic")
    globals()[sys.argv[1]]()
