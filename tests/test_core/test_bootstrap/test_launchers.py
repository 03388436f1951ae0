"""A launcher that states a size which we did not get. For srun, see test_launcher/test_slurm.py."""

import re
import subprocess
import sys

import pytest
from harness.launch import Launch, run

from hvd_tf._core.bootstrap import compat, launchers

pytestmark = pytest.mark.legs("tf1.15", "latest")

SIZE = ["-c", "import hvd_tf as h; h.init(); print(f'size {h.size()}')"]
STALE = {"WORLD_SIZE": "8", "RANK": "3", "SLURM_STEP_NUM_TASKS": "4", "HOROVOD_SIZE": "5"}
MPICH = compat.Library("", "MPICH Version: 5.0.2")


def test_a_process_of_torchruns_kin_does_not_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = subprocess.run([sys.executable, *SIZE], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and not result.stdout
    assert re.search(r"one of 2 \(WORLD_SIZE=2\).*`hvdrun -np 2`", result.stderr), result.stderr


@pytest.mark.parametrize("size", [1, 2])
def test_stale_sizes_do_not_break_a_job_of_mpiruns(size):
    assert run(size, SIZE, env=STALE).count(f"size {size}") == size


def test_torchrun_under_an_mpirun_of_one():
    with Launch(1, SIZE, {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}) as job:
        assert job.wait() != 0 and "one of 2 (WORLD_SIZE=2)" in job.output


@pytest.mark.parametrize(
    "variable",
    ["WORLD_SIZE", "HOROVOD_SIZE", "SLURM_STEP_NUM_TASKS", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE"],
)
def test_each_launchers_variable(variable, monkeypatch):
    for harmless in ["1", " 1\r", "", "auto"]:
        monkeypatch.setenv(variable, harmless)
        launchers.require_size_of_one(MPICH)
    monkeypatch.setenv(variable, "3")
    with pytest.raises(RuntimeError, match=rf"one of 3 \({variable}=3\).*unset {variable}"):
        launchers.require_size_of_one(MPICH)
