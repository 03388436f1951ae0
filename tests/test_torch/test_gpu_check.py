"""scripts/gpu-check, rehearsed on a machine like the one it is meant for, but without the GPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import gpu_check
from harness.launch import ROOT


def copy_the_checkout(folder):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def repack_mpich(folder):
    """The wheel that this environment was given, put together again with no registry."""
    mpich = metadata.distribution("mpich")
    path = folder / f"mpich-{mpich.version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as wheel:
        for file in mpich.files:
            source, name = Path(os.path.normpath(file.locate())), str(file)
            if name.startswith(".."):
                name = f"mpich-{mpich.version}.data/data/{source.relative_to(sys.prefix)}"
            wheel.write(source, name)
    return path


def python_without_mpi(folder):
    """It sees this environment's packages, but not its mpirun, its libmpi or its hvd_tf."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def test_a_rehearsal_from_only_what_would_be_carried(tmp_path):
    carried = tmp_path / "carried"
    copy_the_checkout(carried)
    wheel = repack_mpich(carried)
    assert sum(path.stat().st_size for path in carried.rglob("*")) < 64 * 2**20
    elsewhere = [each for each in os.get_exec_path() if not each.startswith(sys.prefix)]
    path = os.pathsep.join([str(python_without_mpi(tmp_path / "python")), *elsewhere])
    env = {**os.environ, "PATH": path, "PYTHONPATH": "", "TMPDIR": str(tmp_path)}
    command = ["scripts/gpu-check", "--rehearse", wheel.name]
    result = subprocess.run(
        command, cwd=carried, env=env, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"MPI: {tmp_path}" in result.stdout
    assert result.stdout.endswith(f"16 of 16 steps passed.\n{gpu_check.REHEARSAL}\n")


def test_it_goes_on_after_a_failure_until_time_runs_out(capsys):
    steps = {"first": lambda: 1 / 0, "second": lambda: "a figure", "third": lambda: None}
    assert gpu_check.run_steps(steps, iter([9, 5, 0]).__next__) == ["first", "third"]
    output = capsys.readouterr().out
    assert "FAILED: first\nZeroDivisionError" in output and "s) a figure" in output
    assert "no time was left for it" in output


def test_without_a_gpu():
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    script = ROOT / "scripts" / "gpu-check"
    result = subprocess.run([script], env=env, capture_output=True, timeout=60)
    assert result.returncode != 0 and b"needs an NVIDIA GPU" in result.stderr
