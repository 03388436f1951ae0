"""The `horovod` package in compat/, installed as users install it."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
import tensorflow as tf
from harness.launch import ROOT, TESTS, Hvdrun


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compat")
    shutil.copytree(ROOT / "compat", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--target", folder / "site"]
    subprocess.run([*pip, folder / "source"], check=True, timeout=300)
    return folder / "site"


def horovodrun(site, *arguments):
    env = {"PYTHONPATH": os.pathsep.join(map(str, [site, ROOT, TESTS]))}
    with Hvdrun(1, arguments, env, command=[site / "bin" / "horovodrun"]) as job:
        assert job.wait(180) == 0, job.output
        return job.output


def test_a_horovod_script_runs_unchanged(site, tmp_path):
    assert horovodrun(site, "--version") == "0.28.1\n"
    output = horovodrun(
        site, "-np", 2, sys.executable, TESTS / "programs" / "old_script.py", tmp_path
    )
    assert output.count("all is well") == 2


@pytest.mark.skipif(tf.__version__ >= "2", reason="tensorpack 0.11 is for TensorFlow 1")
def test_tensorpacks_trainer(site, tmp_path):
    program = TESTS / "programs" / "tensorpack_trainer.py"
    assert horovodrun(site, "-np", 2, sys.executable, program, tmp_path).count("all is well") == 2


@pytest.mark.legs("tf1.15")
def test_importing_a_package_loads_the_submodules_that_horovods_does(site):
    program = """
import horovod.keras, horovod.tensorflow.keras
assert horovod.tensorflow.mpi_ops.Sum == horovod.tensorflow.Sum and horovod.runner.run
assert horovod.tensorflow.compression.FP16Compressor
assert horovod.tensorflow.functions.broadcast_object
assert horovod.tensorflow.keras.callbacks.__name__ == "horovod.tensorflow.keras.callbacks"
assert horovod.tensorflow.util._executing_eagerly and horovod.keras.elastic.KerasState
assert horovod.common.util.split_list([1, 2, 3], 2) == [[1, 2], [3]]
assert horovod.common.basics.HorovodBasics("", "").mpi_built()
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [site, ROOT]))}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=180)
    assert (site / "ray_lightning" / "tune.py").exists()


def test_it_holds_no_logic():
    logic = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.For, ast.While, ast.Try)
    for path in (ROOT / "compat").rglob("*.py"):
        assert not any(isinstance(node, logic) for node in ast.walk(ast.parse(path.read_text())))
