"""Losing and gaining workers. The final weights must equal NumPy's."""

import signal
import time

import psutil
import pytest
from harness import elastic
from harness.build import with_doubles
from harness.elastic import numpy_job, send_signal

pytestmark = pytest.mark.legs("latest")

HERE = {"localhost": 3}


@pytest.mark.parametrize("hosts", [HERE, {"alpha": 2, "beta": 1, "gamma": 1}], ids=["3", "2+1+1"])
def test_chaos(tmp_path, hosts):
    counts, steps = elastic.chaos(tmp_path, hosts, faults=10, seed=1)
    assert counts["kill"] and steps


@pytest.mark.legs("tf1.15", "latest")  # the system's UCX, and the wheel's
def test_a_death_in_each_part_of_a_step_and_of_a_reset(tmp_path):
    (tmp_path / "die").write_text("sync 0")  # before any other worker has the state
    with numpy_job(tmp_path, {"alpha": 2, "beta": 1}) as job:
        ranks = job.wait_until_training(3)
        assert "All workers start again" in job.output
        for place in "commit 0", "commit 2", "sync 0", "reset 0", "start 1":
            start, before = time.time(), {event["pid"]: event["slot"] for event in ranks}
            job.write("die", place)
            if not place.startswith("commit"):
                send_signal(ranks[2], signal.SIGKILL)
            ranks = job.wait_until_training(3, start)
            assert not (tmp_path / "die").exists()
            kept = [event for event in ranks if event["pid"] in before]
            assert kept and all(x["slot"] == before[x["pid"]] for x in kept)  # on their own GPUs
        job.finish()
        assert "exited with" not in job.output and "started as rank 0" not in job.output
        assert [event["rank"] for event in job.events("done") if event["is_writer"]] == [0]


def test_a_job_that_ends_without_its_writer_says_so(tmp_path):
    flags = ["--min-np", 1, "--blacklist-cooldown-range", 3600, 3600]
    with numpy_job(tmp_path, {"localhost": 2}, flags) as job:
        ranks, start = job.wait_until_training(2), time.time()
        send_signal(ranks[0], signal.SIGKILL)
        job.wait_until_training(1, start)
        job.finish()
        assert "ended with no worker that started as rank 0" in job.output


def test_a_host_that_is_cut_off_and_one_that_replaces_all_others(tmp_path):
    with numpy_job(tmp_path, {"beta": 1, "gamma": 1}, namespaces=3) as job:
        job.wait_until_training(2)
        start = time.time()
        job.set_hosts({"alpha": 1})
        (last,) = job.wait_until_training(1, start)
        assert last["step"] > 1
        job.set_hosts({"alpha": 1, "beta": 2})
        ranks = job.wait_until_training(3, start)
        start = time.time()
        job.hosts.cut("beta")
        job.set_hosts({"alpha": 1})
        for event in ranks[1:]:  # the launcher reaches them by a pipe, which the cut spares
            psutil.Process(event["pid"]).parent().suspend()
        job.wait_until_training(1, start)
        assert "has not answered for 2 s, and is dropped" in job.output
        job.finish()


def test_a_frozen_worker_is_dropped_and_its_slot_cools_down(tmp_path):
    flags = ["--min-np", 1, "--blacklist-cooldown-range", 2, 2]
    with numpy_job(tmp_path, {"localhost": 2}, flags) as job:
        frozen, survivor = job.wait_until_training(2)
        start = time.time()
        send_signal(frozen, signal.SIGSTOP)
        (alone,) = job.wait_until_training(1, start)
        assert (alone["pid"], alone["slot"]) == (survivor["pid"], 1)
        assert not psutil.pid_exists(frozen["pid"])
        assert job.wait_until_training(2, start)[1]["time"] - start > elastic.SILENCE + 1
        job.finish()


def test_a_new_workers_collectives_before_the_decorated_call(tmp_path):
    program = """
from programs.elastic_numpy import *
hvd.init()
assert allreduce(1, "") == 1
if hvd.local_rank() == 2:
    hvd.broadcast_object("needs rank 0")
main(0.01)
"""
    with elastic.ElasticJob(tmp_path, {"localhost": 1}, ["-c", program]) as job:
        job.wait_until_training(1)
        assert "brought nothing" not in job.output
        job.set_hosts({"localhost": 2})
        job.wait_until_training(2)
        job.wait_for("brought nothing")
        job.set_hosts({"localhost": 3})
        job.wait_for("move any broadcast into the state")
        start = time.time()
        job.set_hosts({"localhost": 1})
        job.wait_until_training(1, start)
        job.finish()


def test_a_hundred_resets_leak_nothing(tmp_path):
    resets = 100
    program = """
from programs.elastic_numpy import *
class Restless(State):
    def sync(self):
        super().sync()
        self.first_step = self.step
    def check_host_updates(self):
        super().check_host_updates()
        if self.step == self.first_step + 2 and self.step < 2 * int(sys.argv[1]):
            if hvd.rank() == self.step % 4:
                library.engine().hvdtf_fail(b"as if a link had failed")
            raise hvd.HorovodInternalError("again")
from hvd_tf._core.binding import library
hvd.init()
train(Restless(step=0, weights=np.arange(WEIGHTS)), 0)
"""
    with elastic.ElasticJob(tmp_path, {"alpha": 2, "beta": 1}, ["-c", program, resets + 1]) as job:
        job.wait_for(f'"step": {2 * resets + 1},', count=3)
        job.write("stop")
        assert job.wait() == 0, job.output[-8000:]
        events = [event for event in job.events("trains") if event["rank"] == 0]
    early, last = events[10], events[-1]
    assert len(events) > resets and len({event["pid"] for event in events}) == 1
    assert last["threads"] == early["threads"] and last["files"] <= early["files"] + 2
    assert last["shared"] == early["shared"]
    # A single sample may count 8 MiB of buffers that are in use just then.
    heap = [event["heap"] for event in events]
    assert min(heap[-20:]) - min(heap[:20]) < 1 << 20, heap


def test_nccl_is_aborted_and_connected_again(tmp_path):
    program = """
from programs import elastic_numpy as program
from harness.device import DeviceCall, counters, to_device, to_host
from hvd_tf._core.binding import library
def on_gpu(value, name):
    call = DeviceCall(library.ALLREDUCE, [to_device(program.np.array(value))], name)
    return to_host(call.result()[0])
program.allreduce = on_gpu
program.main(0.01)
assert counters()["nccl_calls"]
"""
    flags = ["--min-np", 2]
    with elastic.ElasticJob(tmp_path, HERE, ["-c", program], flags, with_doubles()) as job:
        ranks = job.wait_until_training(3)
        for victim in 0, 2:
            start = time.time()
            send_signal(ranks[victim], signal.SIGKILL)
            ranks = job.wait_until_training(3, start)
        assert job.finish() and "staged" not in job.output
        assert job.output.count("was killed by") == 2 and "exited with" not in job.output


def test_the_workers_end_with_the_launcher(tmp_path):
    with numpy_job(tmp_path, {"alpha": 1, "beta": 1}) as job:
        ranks = job.wait_until_training(2)
        send_signal(ranks[1], signal.SIGSTOP)
        job.process.kill()
        assert job.wait() == -signal.SIGKILL
