"""Elastic TensorFlow and Keras, through the alias."""

import re
import signal
import time

import pytest
from harness import elastic
from harness.launch import TESTS
from harness.legs import on_leg
from programs import elastic_frameworks

pytestmark = pytest.mark.legs("tf1.15", "latest")


@pytest.mark.parametrize("kind", ["tensorflow", "keras", on_leg("sharded keras", "latest")])
def test_a_script_grows_and_loses_rank_0(tmp_path, kind):
    elastic.check_framework(tmp_path, kind)


@pytest.mark.parametrize("helper", ["MonitoredTrainingSession", "Supervisor"])
def test_a_helpers_checkpoints_follow_rank_0(tmp_path, helper):
    def wait_for_checkpoint(step):
        deadline, state = time.monotonic() + 60, tmp_path / "out" / "checkpoint"
        while int(re.search(r"ckpt-(\d+)", state.read_text())[1]) < step:
            assert time.monotonic() < deadline, job.output
            time.sleep(0.02)

    program = [TESTS / "programs" / "elastic_helpers.py", helper]
    with elastic.ElasticJob(tmp_path, {"localhost": 2}, program, ["--min-np", 1]) as job:
        ranks, start = job.wait_until_training(2), time.time()
        elastic.send_signal(ranks[0], signal.SIGKILL)
        (survivor,) = job.wait_until_training(1, start)
        wait_for_checkpoint(survivor["step"])
        assert len(job.events("trains")) == 3  # so the survivor has written it
        new, old = job.wait_until_training(2, start)
        assert old["pid"] == survivor["pid"]
        wait_for_checkpoint(new["step"])
        job.finish(elastic_frameworks.alone, 1e-6)
        assert "exited with" not in job.output, job.output
