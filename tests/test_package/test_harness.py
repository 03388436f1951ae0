"""The harness blames a job for what it leaves behind, and for nothing else."""

import os
import subprocess
import sys
import tempfile

import pytest
from harness import shared_memory
from harness.launch import TESTS, run

pytestmark = pytest.mark.legs("latest")


@pytest.mark.skipif(
    "not shared_memory.isolate() and not os.environ.get('CI')", reason="mounting needs root"
)
def test_a_file_that_the_job_leaves_in_dev_shm():
    with pytest.raises(AssertionError, match=r"left in /dev/shm: \['forgotten'\]"):
        run(1, ["/dev/shm/forgotten"], python=["touch"])
    os.unlink(f"{shared_memory.FOLDER}/forgotten")


def test_someone_elses_file_in_dev_shm():
    program = """
from harness.launch import Launch
with Launch(1, [], python=["true"]) as job:
    print("started", flush=True)
    input()
    assert job.wait() == 0
"""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", program], cwd=TESTS, **pipes) as tests:
        assert tests.stdout.readline() == "started\n"
        with tempfile.NamedTemporaryFile(dir=shared_memory.FOLDER):
            tests.communicate("\n", timeout=60)
    assert tests.returncode == 0
