"""How `hvdrun --max-restarts` starts ranks again, whatever their framework."""

import signal
import time

import psutil
import pytest
from harness.elastic import send_signal
from harness.launch import Hvdrun
from harness.restarts import PROGRAMS, job_of, resumed_from

pytestmark = pytest.mark.legs("latest")

NUMPY = [PROGRAMS / "restart_numpy.py"]
START = "import os, sys, hvd_tf as hvd\nfrom harness.arrays import allreduce\nhvd.init()\n"


def test_a_rank_moves_to_a_spare_slot_when_its_host_is_gone(tmp_path):
    hosts, flags = dict(beta=1, alpha=2, gamma=1), ["-np", 3, "--gloo-timeout-seconds", 2]
    with job_of(tmp_path, hosts, NUMPY, 2, flags) as job:
        before, start = job.wait_until_training(3), time.time()
        job.hosts.cut("beta")
        psutil.Process(before[0]["pid"]).parent().suspend()  # the cut spares the launcher's pipe
        after = job.wait_until_training(3, start)
        assert "rank 0 moves from beta to gamma" in job.output
        assert after[0]["step"] > before[0]["step"]
        start = time.time()
        send_signal(after[1], signal.SIGSTOP)
        assert [x["slot"] for x in job.wait_until_training(3, start)] == [0, 0, 1]
        job.finish()
        assert len(resumed_from(job)) == 2 and job.output.count("moves from") == 1


def test_with_no_survivor_all_start_from_the_first_line(tmp_path):
    flags = ["--output-filename", tmp_path / "logs"]
    with job_of(tmp_path, {"localhost": 1}, NUMPY, 1, flags) as job:
        (only,), start = job.wait_until_training(1), time.time()
        send_signal(only, signal.SIGKILL)
        assert job.wait_until_training(1, start)[0]["step"] == 2
        job.finish()
        assert "restart 1 of 1: all ranks start again from the script's first line" in job.output
    assert (tmp_path / "logs" / "rank.0" / "stdout").read_text().count("starts") == 2


def test_a_signal_to_hvdrun_brings_no_restart(tmp_path):
    with job_of(tmp_path, {"localhost": 2}, NUMPY) as job:
        job.wait_until_training(2)
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 128 + signal.SIGTERM and "restart 1" not in job.output, job.output


@pytest.mark.parametrize(
    "program, words",
    [
        ("import missing", "used the 2 restarts it may take: worker"),
        (START + "allreduce(1 / hvd.rank())", "may take: worker 0 (rank 0) on localhost exited"),
        (START + "raise SystemExit(3 * hvd.rank())", "(rank 1) on localhost exited with status 3"),
    ],
    ids=["at import", "in training", "at the end"],
)
def test_an_error_that_comes_back_ends_the_job(tmp_path, program, words):
    with job_of(tmp_path, {"localhost": 2}, ["-c", program], 2) as job:
        assert job.wait() == 1 and words in job.output, job.output


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--max-restarts", -1], "must not be negative, but is -1"),
        (["--max-restarts", 1, "--min-np", 1], "does not go with --min-np"),
    ],
)
def test_bad_flags(flags, words):
    with Hvdrun(1, ["-np", 1, *flags, "true"]) as job:
        assert job.wait() == 1 and words in job.output, job.output
