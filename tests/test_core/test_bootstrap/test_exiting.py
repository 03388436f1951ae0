"""Ranks that a signal stops, under plain mpirun. A scheduler signals each rank itself."""

import os
import signal

import pytest
from harness.launch import TESTS, Launch, run

pytestmark = pytest.mark.legs("tf1.15", "latest")

SIGNALS = TESTS / "programs" / "signals.py"


def stop(others, name, seconds, env=None):
    with Launch(2, [SIGNALS, "saves", others, seconds], env) as job:
        job.wait_for("ready", count=2)
        for pid in job.rank_pids():
            os.kill(pid, getattr(signal, name))
        assert job.wait(25) != 0
        return job.output


@pytest.mark.parametrize(
    "others, name",
    [
        ("exit", "SIGTERM"),
        pytest.param("raise", "SIGTERM", marks=pytest.mark.legs("latest")),
        pytest.param("exit 1", "SIGUSR1", marks=pytest.mark.legs("latest")),
        pytest.param("exception", "SIGTERM", marks=pytest.mark.legs("latest")),
        pytest.param("default", "SIGINT", marks=pytest.mark.legs("latest")),
    ],
)
def test_rank_0_finishes_saving(others, name):
    output = stop(others, name, 2.5 if others == "exit" else 1)
    assert f"saved after {name}" in output and "hvd_tf:" not in output, output


def test_the_wait_has_a_limit():
    output = stop("exit", "SIGTERM", 600, {"HVD_TF_STOP_TIME_SECONDS": "0.5"})
    assert "called sys.exit(143) after SIGTERM, and the ranks have not all finished" in output
    assert "in the 0.5 s of HVD_TF_STOP_TIME_SECONDS" in output


def test_a_late_signal_spares_a_rank_that_has_finished():
    assert "saved" in run(2, [SIGNALS, "is_warned_late"])


@pytest.mark.legs("tf1.15")
def test_reading_the_status_of_a_caught_exit_is_no_failure():
    assert "hvd_tf" not in run(2, [SIGNALS, "reads_a_caught_exit_later"])
