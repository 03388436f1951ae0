"""Signals sent to hvdrun, and to the mpirun under it."""

import signal
import sys
import time

import psutil
import pytest
from harness.launch import TESTS, Hvdrun, mpirun

from test_launcher.common import PYTHON, lines_of

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")


SIGNALS = TESTS / "programs" / "signals.py"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_job_ends_with_the_launcher(number):
    with Hvdrun(1, ["-np", 2, *PYTHON, "import time; print('up'); time.sleep(600)"]) as job:
        job.wait_for("up", count=2)
        job.process.send_signal(number)
        time.sleep(2 * (number == signal.SIGKILL))
        assert job.wait(20) != 0


@pytest.mark.parametrize("layout", ["1+1"])
def test_signals_reach_each_ranks_handler_once(layout):
    with Hvdrun(layout, ["-np", 2, "-H", "alpha,beta", sys.executable, SIGNALS, "reports"]) as job:
        job.wait_for("ready", count=2)
        names = ["SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT"]
        for name in names:
            job.process.send_signal(getattr(signal, name))
            job.wait_for(f"got {name}", 20, count=2)

        launcher = psutil.Process(job.process.pid)
        # The child that has sent the last signal may be ending, which process_iter allows for.
        (mpirun_process,) = [
            each
            for each in psutil.process_iter(["ppid", "cmdline"])
            if each.info["ppid"] == launcher.pid and "-np" in (each.info["cmdline"] or [])
        ]
        mpirun_process.send_signal(signal.SIGUSR1)
        job.wait_for("got SIGUSR1", 20, count=4)

        launcher.send_signal(signal.SIGTSTP)
        everyone, deadline = [launcher, *map(psutil.Process, job.rank_pids())], time.time() + 20
        while any(process.status() != psutil.STATUS_STOPPED for process in everyone):
            assert time.time() < deadline
            time.sleep(0.02)
        launcher.send_signal(signal.SIGCONT)
        job.wait_for("got SIGCONT", 20, count=2)

        assert job.wait(30) == 0, job.output
        expected = [f"got {name}" for name in [*names, "SIGUSR1", "SIGCONT"]]
        assert lines_of(0, job.output)[-6:] == lines_of(1, job.output)[-6:] == expected


@pytest.mark.parametrize(
    "layout, name, others", [(1, "SIGINT", "default"), ("1+1", "SIGTERM", "exit")]
)
def test_rank_0_finishes_saving(layout, name, others):
    """It saves for longer than Open MPI's mpirun would wait, on the other host if there is one."""
    where = ["-H", "beta,alpha"] if layout != 1 else []
    program = [sys.executable, SIGNALS, "saves", others, 2.5]
    env = {"HVD_TF_STOP_TIME_SECONDS": "5"} if others == "default" else {}
    with Hvdrun(layout, ["-np", 2, *where, *program], env) as job:
        job.wait_for("ready", count=2)
        job.process.send_signal(getattr(signal, name))
        assert job.wait(25) == 128 + getattr(signal, name), job.output
        # Open MPI's mpirun turns Ctrl-C into SIGTERM.
        assert f"saved after {'SIGTERM' if mpirun()[1] else name}" in job.output, job.output
        assert others == "default" or "killing" not in job.output


@pytest.mark.parametrize("seconds, presses", [("1", 1), ("600", 2)], ids=["limit", "Ctrl-C twice"])
def test_ranks_that_do_not_stop_are_killed(seconds, presses):
    program = ["sh", "-c", "trap '' INT TERM; echo ready; sleep 600"]
    with Hvdrun(1, ["-np", 2, *program], {"HVD_TF_STOP_TIME_SECONDS": seconds}) as job:
        job.wait_for("ready", count=2)
        for _ in range(presses):
            job.process.send_signal(signal.SIGINT)
            job.wait_for(f"The ranks have {seconds} s to finish")
        assert job.wait(20) == 130
        assert "killing the ranks that still run: [0, 1]" in job.output


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize("flags", [[], ["--min-np", 1]], ids=["fixed", "elastic"])
def test_a_rank_saves_although_the_launchers_disks_are_full(flags, tmp_path):
    """Both the one of its own output, and the one of its temporary files."""
    script = f"cd {tmp_path}; trap 'sleep 1; touch saved; exit' TERM; echo text; "
    script += "while mktemp; do :; done; sleep 0.5; touch ready; sleep 60 & wait"
    (tmp_path / "tmp").mkdir()
    setup = 'mount -t tmpfs -o nr_inodes=50 small "$0" && TMPDIR=$0 exec "$@" >/dev/full 2>&1'
    command = ["unshare", "--mount", "sh", "-c", setup, tmp_path / "tmp"]
    command += ["env", "-u", "PYTHONUNBUFFERED", sys.executable, "-m", "hvd_tf._launcher.command"]
    with Hvdrun(1, ["-np", 1, *flags, "sh", "-c", script], command=command) as job:
        deadline = time.monotonic() + 30
        while not (tmp_path / "ready").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        job.process.terminate()
        assert job.wait(30) == 143 and (tmp_path / "saved").exists()
