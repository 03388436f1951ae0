"""Forming a job from a key-value store, with no mpirun."""

import sys

import pytest
from harness.launch import TESTS, Hvdrun, mpirun

from hvd_tf._core.bootstrap import pmi

pytestmark = pytest.mark.legs("tf1.15", "latest")


def test_a_store_forms_a_job(tmp_path):
    """Ranks 0 and 2 share a host, and the variables of outer launchers are in the way."""
    program = [TESTS / "programs" / "file_store.py", tmp_path, "a", "b", "a"]
    env = {"OMPI_COMM_WORLD_SIZE": "7", "PMIX_RANK": "0", "PMIX_NAMESPACE": "x", "WORLD_SIZE": "9"}
    with Hvdrun(1, program, env, command=[sys.executable]) as job:
        status = job.wait(60)
        if mpirun()[1]:
            assert status != 0 and job.output.count("cannot start without mpirun") == 3
            return
        assert status == 0, job.output
        assert 0 < len(list(tmp_path.glob("barrier*-0"))) <= 8  # one rank's requests
        assert sorted(job.output.splitlines()) == [
            "rank 0: local 0 of 2, sum 3",
            "rank 0: outlived its peers' scripts",
            "rank 1: local 0 of 1, sum 3",
            "rank 2: local 1 of 2, sum 3",
        ]


@pytest.mark.parametrize(
    "hosts, blocks",
    [("a", "(0,1,1)"), ("aabbc", "(0,2,2),(2,1,1)"), ("abab", "(0,2,1),(0,2,1)")],
)
def test_the_process_mapping(hosts, blocks):
    assert pmi.process_mapping(hosts) == f"(vector,{blocks})"
