"""Send and receive, without a framework. The soak mixes them with collectives and threads."""

import collections
import json
import random
import re
import time

import numpy as np
import pytest
from harness import reference
from harness.arrays import allreduce, barrier, recv, send, start_allreduce, start_recv, start_send
from harness.build import with_doubles
from harness.launch import TESTS, Launch, run
from harness.legs import on_leg
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._core.binding import library
from hvd_tf._report import trace

pytestmark = pytest.mark.legs("tf1.15", "latest")

PROGRAM = TESTS / "programs" / "messages.py"
on_a_layout_for_each_leg = pytest.mark.parametrize(
    "layout", [on_leg(3, "latest"), on_leg("1+2", "tf1.15")]
)


def neighbours():
    return (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()


@on(1, 2, "2+1")
def test_every_size_goes_round_a_ring_in_order():
    left, right = neighbours()
    around_a_packet = [n + i for n in (32 << 10, 60 << 10) for i in range(-80, 8)]
    sizes = [9_000_000, 0, 1, *around_a_packet, *[3] * 500]

    def arrays(rank):
        return [reference.values(i, rank, [size], "uint8") for i, size in enumerate(sizes)]

    sends = [start_send(array, right, "ring") for array in arrays(hvd.rank())]
    expected = arrays(left)
    receives = [start_recv(array, left, "ring") for array in expected]
    for call, array in zip(receives, expected):
        assert np.array_equal(call.result()[0], array)
    assert all(call.wait() for call in sends)


@on(2)
@pytest.mark.legs("latest")
def test_more_may_be_in_flight_than_collectives():
    start = start_send if hvd.rank() == 0 else start_recv
    calls = [start(i, 1 - hvd.rank()) for i in range(66_000 if hvd.rank() == 0 else 0)]
    barrier()
    assert all(call.wait() for call in calls)
    assert hvd.rank() == 0 or all(recv(0, 0) == i for i in range(66_000))


@on(2, "2+1")
def test_names_match_in_any_order_and_apart_from_collectives():
    left, right = neighbours()
    unmatched = start_allreduce(1, "0") if hvd.rank() == 0 else None
    sends = [start_send([hvd.rank(), i], right, str(i)) for i in range(20)]
    assert allreduce(1, "1") == hvd.size() and not any(call.is_done() for call in sends)
    barrier()
    for i in random.sample(range(20), 20):
        assert recv([0, 0], left, str(i)).tolist() == [left, i]
    assert all(call.wait() for call in sends)
    assert (unmatched or start_allreduce(1, "0")).result()[0] == hvd.size()


@on("2+1")
def test_receiving_from_any_rank():
    if hvd.rank() > 0:
        for i in range(30):
            send([hvd.rank(), i], 0)
        return
    counts = collections.Counter()
    for call in [start_recv([0, 0], library.ANY_SOURCE) for _ in range(60)]:
        source, i = call.result()[0]
        assert (source, i) == (call.receipt[0], counts[source])
        counts[source] += 1


@on(2, "2+1")
def test_a_mismatch_fails_both_ranks():
    last = hvd.size() - 1
    for like, words in (np.zeros((3, 2)), "float64 of shape [3, 2]"), (0, "int64 of shape []"):
        if hvd.rank() in (0, last):
            call = start_recv(like, 0) if hvd.rank() else start_send(np.ones((2, 3)), last)
            both = f"rank 0 sends float64 of shape [2, 3] but rank {last} expects {words}."
            assert both in str(call.exception()) and call.status() == library.MISMATCH
    for start, peer in (start_send, -1), (start_send, hvd.size()), (start_recv, -2):
        with pytest.raises(ValueError, match=f"'x' .* rank {peer}: the ranks are 0 to {last}"):
            start(1, peer, "x")


@on(2, "2+1")
@pytest.mark.parametrize("count", [1, 20_000])
def test_a_message_is_withdrawn_or_delivered_but_never_both(count):
    last, sent, received = hvd.size() - 1, [], []
    for step in range(10**6 if hvd.rank() in (0, last) else 0):
        array = np.full(count, step)
        call = start_recv(array, 0, "racing") if hvd.rank() else start_send(array, last, "racing")
        time.sleep(random.uniform(0, 0.002))
        call.cancel()
        if call.exception():
            assert call.status() == library.CANCELLED
        else:
            received.append(call.result()[0][-1]) if hvd.rank() else sent.append(step)
        if len(sent + received) == 40:
            break
    assert hvd.allgather_object(sent)[0] == hvd.allgather_object(received)[last]


@on("2+1")
def test_process_sets_keep_their_messages_apart():
    for round_ in range(2):  # the second set has the id of the first
        pair = hvd.add_process_set([0, 2])
        inside = dict(process_set=pair.process_set_id)
        left_over = None
        if hvd.rank() == 0:
            outer = start_send(-1, 2, "x")
            send(round_, 2, "x", **inside)
            left_over = start_send(99, 2, "x", **inside)
            outer.wait()
        elif hvd.rank() == 2:
            assert (recv(0, 0, "x", **inside), recv(0, 0, "x")) == (round_, -1)
            left_over = start_recv(0, 0, "y", **inside)
        with pytest.raises(ValueError, match="does not hold"):
            start_send(1, 1, **inside)
        hvd.remove_process_set(pair)
        assert left_over is None or left_over.exception()


@on_a_layout_for_each_leg
def test_ranks_leave_and_start_again(layout):
    output = run(layout, [PROGRAM, "ranks_leave"])
    assert re.findall(r"right (\d)", output) == ["0", "1", "2"], output
    left = r"on \S+ has finished or called shutdown"
    assert len(re.findall(rf"recv 'stale' from any rank: rank . {left}", output)) == 3, output
    assert re.search(rf"recv 'late' from rank 0: rank 0 {left}", output), output
    assert re.search(rf"send 'late' to rank 1: rank 1 {left}", output), output


@on_a_layout_for_each_leg
def test_the_stall_report_names_the_peer(layout):
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "2"}
    with Launch(layout, [PROGRAM, "stalls"], env) as job:
        assert job.wait() != 0
        assert (
            "  rank 0 waits for send 'hidden' to rank 2 and 2 more\n"
            "    rank 2 never asked for it; its nearest name is 'hiden'\n"
            "  rank 1 waits for recv 'orders' from any rank\n"
            "  rank 2 waits for recv 'hiden' from rank 0\n"
            "    rank 0 never sent it; its nearest name is 'hidden'\n"
        ) in job.output


@pytest.mark.legs("latest")
def test_a_fault_fails_every_message():
    with Launch("1+1", [PROGRAM, "meets_a_fault"], with_doubles(DOUBLE_NCCL_FAIL_AT="20")) as job:
        job.wait_for("message failed:", count=6)
        assert len(re.findall("message failed: .*NCCL error", job.output)) == 6, job.output


@pytest.mark.legs("latest")
def test_a_waiting_receiver_is_quiet():
    shares = re.findall(r"share (\S+)", run("1+1", [PROGRAM, "waits_quietly"]))
    assert len(shares) == 2 and max(map(float, shares)) < 0.05


@pytest.mark.legs("latest")
def test_the_timeline_holds_messages_and_the_report_skips_them(tmp_path):
    path = tmp_path / "trace.json"
    run(3, [PROGRAM, "is_recorded"], env={"HOROVOD_TIMELINE": str(path)})
    events = [(event["name"], event.get("args", {})) for event in json.loads(path.read_text())]
    seen = [(kind, a["rank"], a["peer"], a["bytes"]) for kind, a in events if "message" in a]
    assert sorted(seen) == [("RECV", 1, 0, 4_000_000)] * 5 + [("SEND", 0, 1, 4_000_000)] * 5
    assert [event.bytes for event in trace.read(path) if event.tensor == "x"] == [8] * 15
