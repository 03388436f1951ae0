"""How an elastic job starts and ends."""

import signal
import sys

import pytest
from harness.elastic import ElasticJob, numpy_job
from harness.launch import Hvdrun

from hvd_tf._launcher.elastic import script

pytestmark = pytest.mark.legs("latest")

START = """
import os, sys
from programs.elastic_numpy import *
hvd.init()
"""


def outcome(folder, program, flags=("--min-np", 1)):
    with ElasticJob(folder, {"localhost": 2}, ["-c", program], flags) as job:
        return job.wait(), job.output


@pytest.mark.parametrize(
    "program, words",
    [
        ("import missing", "Every worker has failed before training began"),
        (START + "run(lambda state: 1 / 0)(State())", "held the training state has failed"),
        (START + "sys.exit(3 * (hvd.rank() == 0))", "(rank 0) on localhost exited with status 3"),
        (START + "run(lambda state: hvd.rank() and allreduce(1))(State())", "the same steps"),
        (
            START + "run(lambda state: allreduce([1.0] * hvd.rank()))(State())",
            "rank 1 has shape [1]",
        ),
    ],
    ids=["at import", "on all", "at the end", "uneven steps", "a mismatch"],
)
def test_a_scripts_error_ends_the_job(tmp_path, program, words):
    status, output = outcome(tmp_path, program)
    assert status == 1 and words in output, output


def test_the_limits_on_resets_and_on_waiting(tmp_path):
    program = START + "run(lambda state: os.abort() if hvd.rank() else allreduce(1))(State())"
    status, output = outcome(tmp_path, program, ["--reset-limit", 1])
    assert status == 1 and "passed its limit of 1 resets" in output, output
    status, output = outcome(tmp_path, program, ["-np", 3, "--elastic-timeout", 0.5])
    assert status == 1 and "needs 3 workers, but has had only 2" in output, output


@pytest.mark.parametrize(
    "name, words", [("SIGSEGV", "5 errors came"), ("SIGKILL", "20 losses came")]
)
def test_a_batch_that_always_kills_its_worker_ends_the_job(tmp_path, name, words):
    program = f"""{START}
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
@run
def train(state):
    for state.step in range(state.step, 10):
        state.commit()
        if state.step == 3 and hvd.rank() == 1:
            os.kill(os.getpid(), signal.{name})
        allreduce(1)
train(State(step=0))
"""
    status, output = outcome(tmp_path, program, ["--min-np", 2])
    assert status == 1 and f"{words} with no commit between" in output, output


@pytest.mark.parametrize("flags", [[], ["--min-np", 1]], ids=["fixed", "elastic"])
def test_a_command_may_start_with_variables(flags):
    with Hvdrun(1, ["-np", 1, *flags, "A=b c", "D=", "sh", "-c", 'echo "[$A]"']) as job:
        assert job.wait() == 0 and "[b c]" in job.output, job.output


def test_the_last_good_list_of_hosts_stands(tmp_path):
    with numpy_job(tmp_path, {"localhost": 2}, ["--max-np", 2]) as job:
        job.wait_until_training(2)
        job.write("hosts", "<html>Bad gateway</html>")
        job.wait_for("line 1: expected host, host:2 or host slots=2, not '<html>Bad gateway")
        (tmp_path / "hosts").unlink()
        job.wait_for("exited with status 1: cat: hosts: No such file")
        assert job.output.count("The last list of hosts stands") == 2
        assert len(job.events("trains")) == 2
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 128 + signal.SIGTERM


def test_a_discovery_scripts_lines_are_read_like_a_hostfiles(monkeypatch):
    def find(text):
        return script.HostDiscoveryScript(f"printf '{text}'", 4).find_available_hosts_and_slots()

    assert find(r"\357\273\277A:2\r\n\r\n# spot\r\nb  # new\na:2\nc slots=3") == dict(a=2, b=4, c=3)
    assert find("") == {}
    monkeypatch.setattr(script, "_SECONDS", 0.2)
    with pytest.raises(RuntimeError, match="has not finished in 0.2 s"):
        script.HostDiscoveryScript("sleep 60").find_available_hosts_and_slots()


def test_a_function_survives_the_loss_of_a_worker(tmp_path):
    program = """
import hvd_tf
def train():
    from programs.elastic_numpy import State, allreduce, hvd, os, run
    hvd.init()
    @run
    def count(state):
        while state.step < 5:
            if state.step == 2 and hvd.rank() == 0 and not os.path.exists("died"):
                open("died", "w")
                os.abort()
            state.step += allreduce(1) // 2
            state.commit()
        return hvd.rank(), int(state.step)
    return count(State(step=0))
print(hvd_tf.run(train, num_proc=2, min_num_proc=2))
"""
    job = Hvdrun(
        1, ["-c", f"import os; os.chdir({str(tmp_path)!r}){program}"], command=[sys.executable]
    )
    with job:
        assert job.wait() == 0 and "[(0, 5), (1, 5)]" in job.output, job.output
        assert "was killed by SIGABRT" in job.output
