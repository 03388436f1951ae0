"""A rank's subprocess inherits the launcher's variables, and must not abort in MPI_Init."""

import os
import sys

import pytest
from harness import launch

from hvd_tf._core.bootstrap import subprocesses

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")

PROGRAM = launch.TESTS / "programs" / "subprocesses.py"
REFUSED = ": This process is a subprocess of a rank"


def test_a_subprocess_is_refused_until_it_has_a_job_of_its_own():
    with launch.Hvdrun(2, ["-np", 2, sys.executable, PROGRAM, "parent"]) as job:
        assert job.wait() == 0, job.output
        for label in "subprocess", "with descriptors", "spawned":
            assert label + REFUSED in job.output, job.output
        assert "under hvdrun: size 1" in job.output
        assert job.output.count("the job goes on with [0, 1]") == 2


def test_the_subprocesses_of_a_process_without_a_launcher_run_alone():
    with launch.Hvdrun(1, [PROGRAM, "parent"], command=[sys.executable]) as job:
        assert job.wait() == 0 and job.output.count(": size 1") == 4, job.output


def test_the_program_of_a_wrapper_takes_the_ranks_place():
    output = launch.run(2, [PROGRAM, "wrapper"])
    assert output.count("wrapped: size 2") == 2
    assert output.count("close_fds=False") == (0 if launch.mpirun()[1] else 2)


def inherit(monkeypatch, **variables):
    """Makes this process the child of a rank that had these variables when it joined."""
    monkeypatch.setattr(os, "environ", {"PMIX_NAMESPACE": "job", **variables})
    monkeypatch.setattr(subprocesses, "_rank_pid", 0)
    subprocesses._had_torch_place.cache_clear()
    subprocesses.claim_place()
    assert not subprocesses.is_child_of_rank()
    subprocesses._rank_pid = 0


@pytest.mark.parametrize("name", ["PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID", "MASTER_ADDR"])
def test_another_launcher_makes_it_a_rank_again(name, monkeypatch):
    inherit(monkeypatch)
    assert subprocesses.is_no_rank()
    os.environ[name] = "another"
    assert not subprocesses.is_no_rank()


def test_under_torchrun_only_the_ranks_own_store_is_refused(monkeypatch):
    inherit(monkeypatch, RANK="1", WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="1")
    assert not subprocesses.is_no_rank()
    subprocesses.require_free_place_in_store({**os.environ, "MASTER_PORT": "2"})
    with pytest.raises(RuntimeError, match="subprocess of a rank"):
        subprocesses.require_free_place_in_store(os.environ)
