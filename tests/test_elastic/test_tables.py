"""A lost worker leaves no fresh rows in a sharded table."""

import sys

import pytest
from harness.launch import TESTS, Hvdrun

pytestmark = pytest.mark.legs("tf1.15")
PROGRAM = [sys.executable, TESTS / "programs" / "restart_tables.py"]


def test_a_restart_goes_on_from_the_checkpoint(tmp_path):
    with Hvdrun(2, ["-np", 2, "--max-restarts", 1, *PROGRAM, tmp_path]) as job:
        assert job.wait() == 0, job.output
        assert job.output.count(f"rows: {[10.0] * 4}") == 2
        assert "first line" in job.output and "its own part of ShardedEmbedding" in job.output


def test_an_elastic_job_is_refused(tmp_path):
    with Hvdrun(1, ["-np", 1, "--min-np", 1, "-H", "localhost:1", *PROGRAM, tmp_path]) as job:
        assert job.wait() != 0
        assert "ShardedEmbedding 'embedding' cannot be part of an elastic job" in job.output
