"""hvd_tf.run."""

import sys

import pytest
from harness.launch import ROOT, Hvdrun

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")


@pytest.mark.parametrize("layout", [1, "1+1"])
def test_run(layout):
    where = [] if layout == 1 else ["alpha:1,beta:1"]
    with Hvdrun(
        layout, [ROOT / "tests/programs/run_function.py", *where], command=[sys.executable]
    ) as job:
        assert job.wait(90) == 0 and "all is well" in job.output, job.output
