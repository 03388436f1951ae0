"""How `hvdrun --max-restarts` starts ranks again, whatever their framework."""

import signal
import threading
import time

import psutil
import pytest
from harness.elastic import send_signal
from harness.launch import Hvdrun
from harness.restarts import PROGRAMS, job_of, resumed_from

from hvd_tf._core.restarts import position
from hvd_tf._core.restarts.handover import Obstacle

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


class Trainer:
    def __init__(self):
        self.count = 0

    def train(self, step, start):
        while self.count < 9:
            step()
            self.count += 1


def follows(step, start):
    for number in range(start, 9):
        epoch = number // 3  # noqa: F841
        step()


def counts_in_a_for(step, start):
    for _ in range(9):
        step()


def counts_what_is_left(step, start):
    for _ in range(9 - start):
        step()


def counts_in_a_dict(step, start):
    state = {"step": 0}
    while state["step"] < 9:
        step()
        state["step"] += 1


def starts_its_epoch_again(step, start):
    for _epoch in range(start // 3, 3):
        for _batch in range(3):
            step()


def goes_through_batches(step, start):
    for _ in "abcdefghi":
        step()


def positions(loop, start):
    """In a thread, whose stack has none of pytest's loops."""
    found = []
    thread = threading.Thread(target=loop, args=(lambda: found.append(position.current()), start))
    thread.start()
    thread.join()
    return found


def verdict(loop, is_after_step):
    """A loop is lost at step 5, and runs again with 5 as its global step."""
    before, after = positions(loop(), 0), positions(loop(), 5)
    lost = position.following(*before[3:5]) if is_after_step else before[5]
    try:
        return position.difference(position.expected(before[0], lost), after[0])
    except Obstacle as obstacle:
        return str(obstacle)


@pytest.mark.parametrize("is_after_step", [False, True])
@pytest.mark.parametrize(
    "loop, words",
    [
        (lambda: counts_in_a_for, "`_` in counts_in_a_for of test_restarts.py would be 0, not 5"),
        (lambda: counts_what_is_left, "would be 0, not 5"),
        (lambda: counts_in_a_dict, "`state.step`"),
        (lambda: Trainer().train, "`self.count`"),
        (lambda: starts_its_epoch_again, "`_batch`"),
        (lambda: goes_through_batches, "keeps its place in Python"),
        (lambda: follows, None),
    ],
)
def test_a_loop_that_counts_in_python_is_told_apart(loop, words, is_after_step):
    found = verdict(loop, is_after_step)
    assert words in found if words else found is None, found
