"""Scenarios that need the doubles' counters, stalls or faults. The arguments name them."""

import contextlib
import ctypes
import itertools
import random
import sys
import time

import numpy as np
from harness.arrays import BFLOAT16, Call, allreduce, barrier, start_allreduce, start_recv
from harness.device import DeviceCall, Event, counters, device, to_device, to_host

import hvd_tf as hvd
from hvd_tf._core.binding.library import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    CANCELLED,
    ENDED,
    JOIN,
    OK,
    RECV,
    REDUCESCATTER,
    SEND,
)
from hvd_tf._core.bootstrap import mpi


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def ones(count):
    return to_device(np.ones(count, np.float32))


def message(count, source, dest, name=""):
    """This rank's side of it."""
    kind, peer = (SEND, dest) if hvd.rank() == source else (RECV, source)
    return DeviceCall(kind, [ones(count)], name, root=peer)


@contextlib.contextmanager
def counting():
    """Gives a dictionary, which holds how far each counter has moved once the block ends."""
    before, moved = counters(), {}
    yield moved
    moved.update({name: now - before[name] for name, now in counters().items()})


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


def late_message():
    """The sender's input is still being computed, and then the receiver's memory still in use."""
    is_right = True
    for late_rank in [None, 0, 1]:  # the first connects
        device().stall(300 * (hvd.rank() == late_rank))
        (output,) = message(1000, 0, 1).result()
        is_right &= hvd.rank() == 0 or (to_host(output) == 1).all()
    say("right" if is_right else "wrong")


def counts():
    def cost(kind, arrays, **options):
        with counting() as moved:
            DeviceCall(kind, arrays, **options).result()
        return [*moved.values()][:4]

    device()
    say("first", cost(ALLREDUCE, [ones(1)])[3] // 2**20, "MiB")
    small = dict(op=hvd.Average, pre=2, wire="float16")
    say("small", cost(ALLREDUCE, [ones(1000) for _ in range(161)], **small))
    say("large", cost(ALLREDUCE, [ones(2**20) for _ in range(3)]))
    say("broadcast", cost(BROADCAST, [ones(1000) for _ in range(161)])[1:])
    held = counters()["device_bytes"]
    barrier()
    hvd.shutdown()
    say("freed", (held - counters()["device_bytes"]) // 2**20, "MiB")


def starts_no_threads():
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    say("threads", counters()["nccl_threads"])


def gathers():
    """Gradients arrive one by one, while the GPU is still at work on the backward pass."""

    def groups_for(inputs):
        calls = []
        with counting() as moved:
            with device().held():
                for i, each in enumerate(inputs):
                    calls.append(DeviceCall(ALLREDUCE, [each], f"gradient {i}"))
                    time.sleep(0.002 * (1 + hvd.rank()))
                mpi.start().COMM_WORLD.Barrier()
            totals = [call.result()[0] for call in calls]
        assert all((to_host(total) == hvd.size()).all() for total in totals)
        return moved["nccl_groups"]

    DeviceCall(ALLREDUCE, [ones(1)]).result()
    groups = groups_for([ones(1000) for _ in range(60)])
    assert groups <= 4, groups
    # Neither large tensors nor those on the CPU wait for the GPU.
    inputs = [ones(1), ones(1), ones(2**21), ones(1)]
    with device().held():
        calls = []
        for each in inputs[:3]:
            launched = counters()["nccl_groups"]
            calls.append(DeviceCall(ALLREDUCE, [each]))
            while counters()["nccl_groups"] == launched:
                time.sleep(0.001)
        calls.append(DeviceCall(ALLREDUCE, [inputs[3]]))
        assert allreduce(1) == hvd.size()
    assert all((to_host(call.result()[0]) == hvd.size()).all() for call in calls)
    say("gathered")


def gathers_more_behind_a_backlog():
    """With 64 MiB on the stream, 24 MiB wait for one launch. A caller that waits ends that."""

    def start(mebibytes):
        return DeviceCall(ALLREDUCE, [inputs[mebibytes]], finished=Event().handle)

    inputs = {size: ones(size * 2**18) for size in (4, 32)}
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    with device().held():
        for _ in range(2):
            start(32).wait()
        with counting() as moved:
            calls = []
            for _ in range(6):
                calls.append(start(4))
                time.sleep(0.02)
            mpi.start().COMM_WORLD.Barrier()
            calls[-1].wait()
    (total,) = DeviceCall(ALLREDUCE, [ones(1)]).result()
    say("groups", moved["nccl_groups"], "then", to_host(total)[0])


def ends_at_the_launch():
    """With an event, a wait returns while the GPU is held, and only that event orders a stream."""
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    message(1, 0, 1).result()
    for kind, peer in (ALLREDUCE, 0), ([SEND, RECV][hvd.rank()], 1 - hvd.rank()):
        finished, data = Event(), ones(1000)
        to_host(data)
        # Rank 1's own stream is idle, so only the event keeps it from reading too early.
        with device().held() if hvd.rank() == 0 else contextlib.nullcontext():
            (output,) = DeviceCall(kind, [data], root=peer, finished=finished.handle).result()
            finished.order()
            barrier()
            time.sleep(0.2 * (hvd.rank() == 0))
        if kind != SEND:
            say("returned with", to_host(output)[-1])


def stays_on_the_device():
    """Says what each collective of 4 MiB costs in launches, NCCL's calls, and MiB to the host."""

    def cost(name, kind, dtype=np.float32, **options):
        inputs = [to_device(np.ones(2**20, np.float32).view(dtype))]
        to_host(ones(1))
        with counting() as moved:
            DeviceCall(kind, inputs, **options).result()
        say(name, moved["launches"], moved["nccl_calls"], moved["bytes_to_host"] // 2**20)
        return moved

    cost("allgather", ALLGATHER)
    assert cost("reducescatter", REDUCESCATTER)["nccl_bytes"] == 2**22 // hvd.size()
    cost("adasum", ALLREDUCE, op=hvd.Adasum)
    cost("bfloat16", ALLREDUCE, BFLOAT16)
    cost("message", [SEND, RECV][hvd.rank()], root=1 - hvd.rank())
    alone = hvd.add_process_set([1])
    if alone.included():
        cost("process set", ALLREDUCE, process_set=alone.process_set_id)
        cost("beside a joined rank", ALLREDUCE)
    Call(JOIN, [], answer=(ctypes.c_int32 * 1)()).result()


def sends_nothing():
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    splits = [0, hvd.rank()]
    (rows,) = DeviceCall(ALLTOALL, [ones(hvd.rank())], splits=splits).result()
    say("received", to_host(rows).tolist())


def captures():
    """The script captures a graph, while a collective from before is still running."""
    stream, data = ctypes.c_void_p(), ones(1)
    device().call("cuStreamCreateWithPriority", ctypes.byref(stream), 1, 0)
    device().call("cuStreamBeginCapture_v2", stream, 0)
    (total,) = DeviceCall(ALLREDUCE, [ones(1)]).result()
    try:
        DeviceCall(ALLREDUCE, [data], "inside", stream=stream)
    except ValueError as error:
        say(error)
    device().call("cuStreamEndCapture", stream, None)
    say("captured beside", to_host(total))


def overlaps():
    """A call that waits for the GPU holds up neither its caller nor a collective on the CPU."""
    DeviceCall(ALLREDUCE, [ones(1)]).result()
    with device().held():
        waiting = [DeviceCall(ALLREDUCE, [ones(1)]), message(1, 0, 1)]
        say("sum", allreduce(1), "while waiting:", not any(call.is_done() for call in waiting))
    for call in waiting:
        call.result()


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


def withdraws_messages():
    """Each is withdrawn or delivered, never both. What is unmatched holds up nothing else."""
    unmatched = DeviceCall(
        [SEND, RECV][hvd.rank()], [ones(1)], f"{hvd.rank()}", root=1 - hvd.rank()
    )
    steps = []
    for step in itertools.count():
        data = to_device(np.full(1000, step))
        call = DeviceCall([SEND, RECV][hvd.rank()], [data], root=1 - hvd.rank())
        time.sleep(random.uniform(0, 0.004))
        call.cancel()
        if call.exception():
            assert call.status() == CANCELLED
        else:
            steps.append(to_host(call.result()[0])[-1] if hvd.rank() else step)
        if len(steps) == 20:
            break
    sent, received = hvd.allgather_object(steps)
    assert sent == received and to_host(DeviceCall(ALLREDUCE, [ones(1)]).result()[0]) == 2
    unmatched.cancel()
    assert unmatched.exception() and unmatched.status() == CANCELLED
    barrier()  # or the peer's exit could fail it first
    say("withdrawn")


def leaves_during_messages():
    """Rank 1 leaves with messages under way. The other two have yet to connect, and go on."""
    rank = hvd.rank()
    for _ in range(2):
        DeviceCall(ALLREDUCE, [ones(1)]).result()
        sources = [0, 1] * 10 if rank < 2 else []
        calls = [message(1000, source, 1 - source) for source in sources]
        if rank == 1:
            calls[0].result()
            hvd.shutdown()
        for call in calls:
            call.exception()
            assert call.status() in (OK, ENDED)
        if rank != 1:
            assert start_recv(0, 1, "never").exception()
            (output,) = message(1000, 0, 2).result()
            assert rank == 0 or (to_host(output) == 1).all()
            hvd.shutdown()
        hvd.init()
    say("went on")


def pipes():
    trains(lambda: message(1000, 0, 1))


def trains(start=lambda: DeviceCall(ALLREDUCE, [ones(1000)])):
    while True:
        error = start().exception()
        if error:
            return say("raised:", error)


if __name__ == "__main__":
    hvd.init(process_sets="dynamic")
    for scenario in sys.argv[1:]:
        globals()[scenario]()
