"""Jobs under the real srun, salloc and sbatch. Node alpha has two CPUs, and beta has one."""

import json
import os
import re
import shlex
import sys

import numpy as np
import pytest
from harness import slurm as harness
from harness.launch import ROOT, mpirun

from hvd_tf._launcher import plan
from test_launcher.common import PLACE, PYTHON, lines_of

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")

HVDRUN = [sys.executable, "-m", "hvd_tf._launcher.command"]


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("network namespaces need root")
    with harness.running() as cluster:
        yield cluster


def finish(slurm, *command):
    with harness.Command(slurm, *command) as job:
        return job.wait(60), job.output + slurm.log()


def assert_places(text, hosts):
    for rank, host in enumerate(hosts):
        assert lines_of(rank, text) == [f"{rank} {host} {[1] * len(hosts)}"], text


@pytest.mark.parametrize(
    "allocation, flags, hosts",
    [
        ("--ntasks=3", [], ["alpha", "alpha", "beta"]),
        ("--nodes=2", ["-np", 4], ["alpha", "alpha", "beta", "beta"]),
    ],
    ids=["uneven nodes", "more ranks than tasks"],
)
def test_hvdrun_takes_its_hosts_from_the_allocation(slurm, allocation, flags, hosts):
    status, text = finish(slurm, "salloc", allocation, *HVDRUN, *flags, *PYTHON, PLACE)
    assert status == 0, text
    assert_places(text, hosts)


def test_hvdrun_in_a_batch_job_on_one_node(slurm):
    script = " ".join(map(shlex.quote, [*HVDRUN, "-np", "2", *PYTHON, PLACE])) + "; echo status $?"
    with harness.Command(slurm, *harness.SBATCH, "-n2", "--nodes=1", "--wrap", script) as job:
        assert job.wait() == 0 and "status 0" in job.output, job.output
        assert_places(job.output, ["alpha", "alpha"])


@pytest.mark.parametrize("plugin", ["pmix", "pmi2", "none"])
def test_srun_works_or_names_the_flag(slurm, plugin):
    right = "pmix" if mpirun()[1] else "pmi2"
    status, text = finish(slurm, "srun", "-n3", "--label", f"--mpi={plugin}", *PYTHON, PLACE)
    if plugin == right:
        assert status == 0 and "2: 2 beta [1, 1, 1]" in text, text
    else:
        assert status != 0 and text.count(f"Pass `srun --mpi={right}`") == 3, text
        assert "uninstall" not in text


@pytest.mark.legs("tf1.15", "latest")
def test_the_manuals_job_saves_and_resumes(slurm):
    page = (ROOT / "docs" / "slurm.md").read_text()
    script, program = (
        re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("bash", "python")
    )
    (slurm.folder / "job.sh").write_text(script.replace("hvdrun", " ".join(HVDRUN)))
    (slurm.folder / "train.py").write_text(program.replace("100_000", "10**9"))
    data = np.random.RandomState(0).normal(size=(30, 4))
    np.save(slurm.folder / "data.npy", data)
    env = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}

    with harness.Command(slurm, *harness.SBATCH, "--ntasks=3", "job.sh", env=env) as job:
        slurm.wait_until(
            lambda: job.output.count("starting at step 0") == 3 or job.has_ended(), 180, job
        )
        assert not job.has_ended(), job.output
        number = slurm.ask("squeue", "--noheader", "--format=%i")
        slurm.ask("scancel", "--batch", "--signal=USR1", number)  # what --signal=B:USR1 sends
        slurm.wait_until(
            lambda: slurm.ask("squeue", "--noheader", "--format=%T") == "PENDING", 60, job
        )
        saved = int(re.search(r"saved step (\d+)", job.output)[1])
        (slurm.folder / "train.py").write_text(program.replace("100_000", str(saved + 50)))
        slurm.release(number)
        assert job.wait() == 0 and job.output.count(f"starting at step {saved}\n") == 3, job.output
        assert "hvdrun:" not in job.output
        found = re.search(rf"saved step {saved + 50} with weights (.*)", job.output)[1]

    weights, inputs = np.zeros(3), data[:, :3]
    for _ in range(saved + 50):
        weights -= 1e-4 * 2 * inputs.T @ (inputs @ weights - data[:, 3]) / len(data)
    np.testing.assert_allclose(json.loads(found), weights, rtol=1e-6)


@pytest.mark.legs("latest")
def test_placing_ranks(slurm, monkeypatch):
    allocation = dict(SLURM_JOB_NODELIST="A[08-10],b7", SLURM_TASKS_PER_NODE="2(x3),1", **slurm.env)
    for name, value in allocation.items():
        monkeypatch.setenv(name, value)
    assert plan.place(None, None, None) == {"A08": 2, "A09": 2, "A10": 2, "b7": 1}
    assert plan.place(3, None, None) == {"A08": 2, "A09": 1}
    assert plan.place(9, None, None) == {"A08": 3, "A09": 2, "A10": 2, "b7": 2}
    assert plan.place(2, "b7:2", None) == {"b7": 2}
    for counts, message in [
        ("2(x2)", "does not fit the allocation's 4"),
        ("2x4", "must look like"),
    ]:
        monkeypatch.setenv("SLURM_TASKS_PER_NODE", counts)
        with pytest.raises(ValueError, match=message):
            plan.place(None, None, None)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "7")
    assert plan.place(2, None, None) == {"localhost": 2}
