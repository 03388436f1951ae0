"""Every fault ends in a message that names its cause. `Launch.wait` checks that nothing is left."""

import re
import signal
import socket
import time

import pytest
from harness.launch import TESTS, Launch, ranks_per_host, run
from harness.legs import on_leg

from hvd_tf._core import settings

pytestmark = pytest.mark.legs("tf1.15", "latest")

FAULTS = TESTS / "programs" / "faults.py"
GRAPH_FAULTS = TESTS / "programs" / "graph_faults.py"
# Reports after 2 s, and the end after 4 s where the default would wait ten minutes.
IMPATIENT = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "2", "TEN_MINUTES": "4"}
LIMITED = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "2", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "3"}

on_one_host_and_two = pytest.mark.parametrize("layout", [3, "1+2"])
# For slow tests, each leg takes one layout.
on_a_layout_for_each_leg = pytest.mark.parametrize(
    "layout", [on_leg(3, "latest"), on_leg("1+2", "tf1.15")]
)
on_two_ranks = pytest.mark.parametrize("layout", [on_leg(2, "tf1.15"), on_leg("1+1", "latest")])


def last_rank(layout):
    host = "beta" if "+" in str(layout) else socket.gethostname()
    return f"rank {sum(ranks_per_host(layout)) - 1} on {host}"


def numbers_after(words, output):
    found = [float(number) for number in re.findall(rf"{words} ([\d.e-]+)", output)]
    assert found, output
    return found


def line_of(comment):
    lines = GRAPH_FAULTS.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(comment))


def fail(layout, arguments, env=None, within=None):
    with Launch(layout, arguments, env) as job:
        assert job.wait() != 0, job.output
        if within:
            assert job.ended_at - numbers_after("fault at", job.output)[0] < within, job.output
        return job.output


@on_one_host_and_two
@pytest.mark.parametrize("mpi4py_first", ["", "1"])
@pytest.mark.parametrize(
    "how, cause", [("exception", "KeyError: 'the cause'"), ("exit", "sys.exit(3)")]
)
def test_a_failure_ends_peers_that_wait_in_their_own_mpi_call(layout, how, cause, mpi4py_first):
    output = fail(layout, [FAULTS, "fails", how], {"IMPORT_MPI4PY_FIRST": mpi4py_first}, within=3)
    assert cause in output and "in fails\n" in output, output
    assert f"ending the job: {last_rank(layout)}" in output


def test_raising_system_exit():
    output = fail(2, [FAULTS, "raises_system_exit"], within=3)
    assert f"{last_rank(2)} exited with status 3" in output


@pytest.mark.parametrize("mpi4py_first", ["", "1"])
@pytest.mark.parametrize("scenario", ["catches_its_own_exit", "finalizes_by_itself"])
def test_orderly_exits_are_no_fault(scenario, mpi4py_first):
    assert "hvd_tf" not in run(2, [FAULTS, scenario], env={"IMPORT_MPI4PY_FIRST": mpi4py_first})


@pytest.mark.parametrize("layout", [2, "1+1"])
@pytest.mark.parametrize("how", ["finish", on_leg("shutdown", "tf1.15")])
def test_a_rank_leaves_while_others_train(layout, how):
    output = run(layout, [GRAPH_FAULTS, "one_rank_leaves", how])
    assert f"Horovod has been shut down: {last_rank(layout)} has finished" in output
    assert numbers_after("error at", output)[0] - numbers_after("fault at", output)[0] < 3


@on_one_host_and_two
def test_a_rank_is_killed(layout):
    assert "training" in fail(layout, [FAULTS, "trains", "SIGKILL", 2], within=3)


@on_one_host_and_two
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_mpirun_is_interrupted(layout, number):
    with Launch(layout, [FAULTS, "trains"]) as job:
        job.wait_for("training", count=3)
        sent_at = time.time()
        job.process.send_signal(number)
        job.wait()
        assert job.ended_at - sent_at < 3


@on_one_host_and_two
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_is_frozen(layout, victim):
    output = fail(layout, [FAULTS, "trains", "SIGSTOP", victim], IMPATIENT, within=15)
    who = (
        last_rank(layout)
        if victim
        else f"rank 0 on {'alpha' if layout != 3 else socket.gethostname()}"
    )
    assert len(re.findall(rf"stalled for \d+ s. {who} is not responding", output)) == 1, output
    assert f"ending the job: {who} is not responding" in output


@pytest.mark.parametrize("layout", ["1+2"])
def test_the_link_is_cut(layout, tmp_path):
    # Open MPI's mpirun can crash when it is ended, and then leaves its own files.
    env = {**IMPATIENT, "OMPI_MCA_btl_vader_backing_directory": str(tmp_path)}
    with Launch(layout, [FAULTS, "trains"], env) as job:
        job.wait_for("training", count=3)
        job.hosts.cut("beta")
        assert job.wait(40) != 0
        assert "ranks 1-2 on beta are not responding" in job.output


@on_a_layout_for_each_leg
def test_a_report_on_a_thousand_tensors_fits_on_a_screen(layout):
    output = fail(layout, [FAULTS, "waits_for_different_tensors"], IMPATIENT)
    (report,) = re.findall(r"hvd_tf: stalled.*\n(?:  .*\n)+", output)
    assert len(report.splitlines()) <= 24
    assert "ranks 0-1 wait for allreduce 'layer" in report and "and 999 more" in report
    assert re.search(
        r"rank 2 waits for allreduce 'layer(\d+)/gamma' and 999 more\n    ranks 0-1 never asked "
        r"for it; the nearest name that rank 0 did ask for is 'layer\1/kernel'",
        report,
    ), report
    assert "ending the job: every rank has been waiting for 4 s" in output
    assert "notice" not in output


@on_two_ranks
def test_one_rank_has_an_extra_variable(layout):
    output = fail(layout, [GRAPH_FAULTS, "has_an_extra_variable"], LIMITED)
    assert output.count("Every rank is waiting") == 1
    assert (
        "rank 1 waits for allreduce 'gradient of dense_1/kernel' "
        f"(built at graph_faults.py:{line_of('the line in the report')})\n    rank 0 never asked "
        "for it; the nearest name that rank 0 did ask for is 'gradient of dense/kernel'"
    ) in output, output


def test_a_report_sees_through_autograph():
    output = fail(2, [GRAPH_FAULTS, "stalls_in_a_function"], LIMITED)
    assert f"(built at graph_faults.py:{line_of('the line in the function')})" in output, output


@on_a_layout_for_each_leg
def test_a_busy_root_gets_a_notice_at_most(layout):
    output = run(layout, [FAULTS, "root_is_busy", 6], env=IMPATIENT)
    assert output.count("sum 3") == 3
    assert output.count("hvd_tf: ") == output.count("hvd_tf: notice") == 2, output
    assert "ranks 1-2 wait for allreduce 'after saving'\n    rank 0 never asked" in output
    assert "ranks 1-2 have finished, but rank 0 is still running" in output


def test_the_shutdown_time_limits_any_wait():
    output = fail(2, [FAULTS, "root_is_busy", 60], LIMITED)
    assert "a wait has passed the 3 s of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS" in output


@pytest.mark.legs("latest")
def test_the_check_can_be_disabled():
    env = {**LIMITED, "HOROVOD_STALL_CHECK_DISABLE": "1"}
    assert "hvd_tf" not in run(2, [FAULTS, "root_is_busy", 4], env=env)


def test_the_default_limits(monkeypatch):
    for name in LIMITED:
        monkeypatch.delenv(name, raising=False)
    assert settings.stall_limits() == (60, 600, float("inf"))


@pytest.mark.parametrize(
    "name, value",
    [
        ("HOROVOD_STALL_CHECK_TIME_SECONDS", "1m"),
        ("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "-5"),
        ("HOROVOD_STALL_CHECK_DISABLE", "maybe"),
    ],
)
def test_a_setting_that_does_not_parse(name, value):
    assert re.search(
        f"{name} must be .*, not '{value}'", fail(2, [FAULTS, "trains"], {name: value})
    )


def test_a_rank_that_is_late_for_init_gets_a_notice():
    program = "import os, time, hvd_tf\n"
    program += "time.sleep(4 * int(os.getenv('PMI_RANK') or os.getenv('OMPI_COMM_WORLD_RANK')))\n"
    output = run(2, ["-c", program + "hvd_tf.init()"], env=IMPATIENT)
    assert output.count("has been in hvd.init() for 2 s. Every rank must call it") == 1


@on_one_host_and_two
def test_fork_after_init(layout):
    output = run(layout, [FAULTS, "forks"])
    assert output.count("child: A forked child cannot run collectives") == 6
    assert output.count("child status 0") == output.count("child status 7") == 3


@on_one_host_and_two
def test_init_after_shutdown(layout):
    assert run(layout, [FAULTS, "restarts"]).count("restarted") == 3


def test_init_after_a_peer_has_exited():
    assert f"because {last_rank(2)} has exited" in fail(2, [FAULTS, "restarts_alone"])


@pytest.mark.parametrize("layout", ["1+2", "3+0"], ids=["two hosts", "one host"])
def test_dev_shm_is_full(layout):
    """Each launch gets a small /dev/shm of its own, with room for MPI's files but not for ours."""
    script = 'mount -t tmpfs -o size=4m tmpfs /dev/shm && exec "$@"'
    small = ["unshare", "--mount", "sh", "-c", script, "sh"]
    env = {
        "OMPI_MCA_btl_vader_backing_directory": "/tmp",
        "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS": "8",
    }
    output = run(layout.replace("+0", ""), [FAULTS, "checks_sums"], under=small, env=env)
    assert output.count("right: True") == 3 and re.search("local size: [23]", output)
    assert (
        output.count("in /dev/shm ([Errno 28] No space left on device), so they will use MPI") == 1
    )


@on_two_ranks
def test_memory_runs_out(layout):
    output = run(layout, [GRAPH_FAULTS, "runs_out_of_memory"])
    assert "allgather 'rows': out of memory for an output of 600000000 bytes" in output
    assert "shape [600000, 1000]" in output and output.count("then 2") == 2


def test_too_many_pending_requests():
    output = run(2, [FAULTS, "asks_too_much"])
    assert "already has 65536 collectives pending, which is the limit" in output
    assert output.count("then 2") == 2


@on_a_layout_for_each_leg
def test_idle_and_waiting_ranks_are_quiet(layout):
    assert max(numbers_after("share", run(layout, [FAULTS, "idles"]))) < 0.01


@pytest.mark.parametrize(
    "scenario", [("changes_shapes", 100_000), ("builds_graphs", 1000)], ids=str
)
@pytest.mark.alone  # On busy cores, each of its many steps waits for a time slice.
def test_memory_is_flat(scenario):
    output = run(2, [GRAPH_FAULTS, *scenario], timeout=600)
    for rank in range(2):
        resident = numbers_after(f"rank {rank} resident", output)
        assert resident[-1] - resident[0] < 5, resident
