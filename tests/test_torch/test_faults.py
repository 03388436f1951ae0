"""The fault table of docs/troubleshooting.md, under PyTorch."""

import re
import signal

import pytest
from harness.launch import TESTS, Launch, run
from test_engine.test_faults import IMPATIENT, fail

FAULTS = TESTS / "programs" / "torch_faults.py"


@pytest.mark.parametrize(
    "kind, fault, seconds, words",
    [
        ("horovod", "exception", 3, "KeyError: 'the cause'.*ending the job: rank 1 on"),
        ("hook", "exception", 3, "KeyError: 'the cause'.*ending the job: rank 1 on"),
        ("horovod", "finish", 5, "HorovodInternalError: Horovod has been shut down: rank 1 on"),
        ("hook", "finish", 5, "Horovod has been shut down: rank 1 on"),
        ("ddp", "finish", 5, "Horovod has been shut down: rank 1 on"),
        ("ddp", "SIGKILL", 3, "training"),
        ("hook", "SIGSTOP", 15, "ending the job: rank 1 on \\S+ is not responding"),
        (
            "horovod",
            "other",
            15,
            r"'gradient of weights' \(built at torch_faults.py:\d+\)\n +rank 0 never asked for it; "
            "the nearest name that rank 0 did ask for is 'gradient of weight'",
        ),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_fault_ends_the_job_and_is_named(kind, fault, seconds, words):
    output = fail(2, [FAULTS, "trains", kind, fault], IMPATIENT, within=seconds)
    assert re.search(words, output, re.DOTALL), output


def test_a_busy_rank_gets_a_notice():
    output = run(2, [FAULTS, "trains", "horovod", "busy"], env=IMPATIENT)
    assert output.count("trained") == 2 and output.count("hvd_tf: notice") == 1


def test_mpirun_is_interrupted():
    with Launch(2, [FAULTS, "trains", "hook", "none"]) as job:
        job.wait_for("training", count=2)
        job.process.send_signal(signal.SIGINT)
        job.wait(5)


@pytest.mark.parametrize("layout", ["1+1"])
def test_the_link_is_cut(layout):
    with Launch(layout, [FAULTS, "trains", "ddp", "none"], IMPATIENT) as job:
        job.wait_for("training", count=2)
        job.hosts.cut("beta")
        assert job.wait(40) != 0 and "rank 1 on beta is not responding" in job.output


def test_a_data_loader_forks_after_init():
    assert run(2, [FAULTS, "loads_with_workers"]).count("sum 6") == 2
