"""Installing outside the checkout, and what a user is told when something is missing."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness.launch import ROOT, mpirun, run

pytestmark = pytest.mark.legs("tf1.15", "latest")

USE_AN_OP = "import hvd_tf as hvd; hvd.allreduce"


def attempt(*arguments, cwd=ROOT, python=sys.executable, **env):
    command = [python, *map(str, arguments)]
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    return subprocess.run(command, cwd=cwd, env={**os.environ, **env}, **options)


def assert_refused(result, message):
    assert result.returncode != 0 and re.search(message, result.stdout, re.S), result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run([*git, "add", "-A"], check=True, cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, *author, "commit", "-qm", "test"], check=True, cwd=ROOT)
    subprocess.run(["git", "-C", folder, "checkout", "-q", "."], check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.legs("latest")
def test_an_installed_copy_trains(source, repository, tmp_path):
    requirement = f"git+file://{repository}"
    if source == "wheel":
        built = attempt("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository)
        assert built.returncode == 0, built.stdout
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "a site"
    installed = attempt("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert installed.returncode == 0, installed.stdout
    assert (site / "hvd_tf" / "py.typed").exists()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    program = "import runpy, hvd_tf._core.binding.library as l; print(l.engine())\n"
    program += "runpy.run_path('session.py')"
    output = run(2, ["-c", program], env={"PYTHONPATH": str(site)}, cwd=tmp_path / "examples")
    assert f"CDLL '{site}" in output
    assert float(re.search(r"test accuracy: (\S+)", output)[1]) >= 0.95


def test_installing_without_a_compiler(repository, tmp_path):
    result = attempt("setup.py", "build_ext", "-b", tmp_path, cwd=repository, CXX="no-such-c++")
    assert_refused(result, r"needs a C\+\+17 compiler, and 'no-such-c\+\+' was not found. Install")


def test_first_use_without_a_compiler(tmp_path):
    result = attempt("-c", USE_AN_OP, HVD_TF_CACHE=str(tmp_path), CXX="no-such-c++")
    assert_refused(result, r"cannot run 'no-such-c\+\+'.*Install one")


def test_a_read_only_cache():
    assert_refused(
        attempt("-c", USE_AN_OP, HVD_TF_CACHE="/sys/cache"), "/sys/cache.*Set HVD_TF_CACHE"
    )


def test_first_use_on_a_file_system_without_locks(tmp_path):
    """The compiler is a stand-in, since the real one would take a minute."""
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\necho compiled >"$4"\n')
    compiler.chmod(0o755)
    program = "import errno, fcntl, os; from hvd_tf._tensorflow.ops import build\n"
    program += "def flock(*_): raise OSError(errno.ENOSYS, 'Function not implemented')\n"
    program += f"os.environ.update(HVD_TF_CACHE={str(tmp_path)!r}, CXX={str(compiler)!r})\n"
    program += "fcntl.flock = flock; build.built(build._SHIM / 'ops.cc', 'ops')"
    result = attempt("-c", program)
    assert result.returncode == 0, result.stdout
    assert [path.read_text() for path in tmp_path.glob("*.so")] == ["compiled\n"]


def test_without_mpi(tmp_path):
    """This is how mpi4py fails when it finds no library."""
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py" / "__init__.py").write_text("def rc(): pass")
    (tmp_path / "mpi4py" / "MPI.py").write_text("raise RuntimeError('cannot load MPI library')")
    result = attempt("-c", "import hvd_tf; hvd_tf.init()", PYTHONPATH=str(tmp_path))
    assert_refused(result, "found no MPI library.*pip install mpich")


def test_the_basics_need_no_tensorflow():
    program = "import sys, hvd_tf as hvd; sys.modules['tensorflow'] = None; hvd.init()\n"
    result = attempt("-c", program + "print('size', hvd.size()); hvd.allreduce")
    assert_refused(result, "size 1")
    assert_refused(result, "needs TensorFlow: `pip install tensorflow`")


def test_before_init():
    assert_refused(attempt("-c", "import hvd_tf; hvd_tf.rank()"), r"ValueError: .*use hvd.init\(\)")


def test_under_another_mpis_mpirun(tmp_path):
    if mpirun()[1]:
        installed = attempt("-m", "pip", "install", "--target", tmp_path, "mpich")
        assert installed.returncode == 0, installed.stdout
        launcher = [tmp_path / "bin" / "mpiexec.hydra", "-localhost", "127.0.0.1"]
    elif shutil.which("mpirun.openmpi") or os.environ.get("CI"):
        launcher = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
    else:
        pytest.skip("needs Open MPI as well")
    program = [sys.executable, "-c", "import hvd_tf; hvd_tf.init()"]
    result = attempt(*launcher[1:], "-np", 2, *program, python=launcher[0])
    assert_refused(result, "one of 2 .*launcher does not belong to the MPI library")


@pytest.mark.parametrize("source", ["shim/ops.cc", "xla/custom_call.cc"])
def test_the_shim_compiles_without_warnings(source):
    from hvd_tf._tensorflow import compat

    if source.startswith("xla") and not compat.CAN_REDEFINE_FUNCTIONS:
        pytest.skip("this TensorFlow cannot compile collectives")
    flags = [flag.replace("-I/", "-isystem/") for flag in compat.compile_flags()]
    strict = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-DNDEBUG", "-Ihvd_tf/_engine"]
    result = attempt(*flags, *strict, f"hvd_tf/_tensorflow/{source}", python="g++")
    assert result.returncode == 0, result.stdout
