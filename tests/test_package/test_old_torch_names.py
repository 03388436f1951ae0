"""Libraries that import `horovod.torch` work through the alias in compat/."""

import os
import sys

from harness.launch import ROOT, TESTS, Hvdrun


def test_ignites_horovod_back_end():
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "compat", ROOT, TESTS]))}
    with Hvdrun(1, [TESTS / "programs" / "ignite_trainer.py"], env, [sys.executable]) as job:
        assert job.wait(240) == 0, job.output
        assert job.output.count("all is well") == 2, job.output
