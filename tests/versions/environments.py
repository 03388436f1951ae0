"""One virtual environment for each release. uv links the files that they have in common."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness.launch import ROOT

_UV = Path(sys.executable).with_name("uv")
# hvd_tf comes from the checkout, so these are its dependencies, and those of the tests.
_COMMON = ["numpy", "mpi4py", "cloudpickle", "pyyaml", "pytest", "psutil", "setuptools>=61"]
_TIMEOUT = 1800


def _run(*command, **variables):
    """Returns its output, which a failure carries too."""
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **variables},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_TIMEOUT,
    )
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(done.args)} failed:\n{done.stdout[-4000:]}")
    return done.stdout


def _base_python(version):
    script = 'source scripts/environment.sh && find_python "$0"'
    return _run("bash", "-c", script, version).strip()


def _install(release):
    """Makes the release's environment unless that is done, and returns its Python."""
    folder = Path(sys.prefix).parent / "releases" / release.name
    python, stamp = folder / "bin" / "python", folder / "installed"
    wanted = repr([release, _COMMON])
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    shutil.rmtree(folder, ignore_errors=True)
    requirements = release.requirements
    if release.conda and shutil.which("micromamba"):
        create = ["micromamba", "create", "--yes", "--no-pyc", "--prefix", folder]
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run(*create, *channel, *release.conda)
        requirements = ()
    else:
        _run(_UV, "venv", "--no-project", "--python", _base_python(release.python), folder)
    (folder / "excluded").write_text("triton")  # PyTorch's compiler for GPUs, at 700 MB
    command = [_UV, "pip", "install", "--python", python, "--excludes", folder / "excluded"]
    # On Python 3.7, mpi4py builds from source; without optimization, that takes minutes less.
    _run(*command, *requirements, *_COMMON, CFLAGS="-O0")
    stamp.write_text(wanted)
    return python


def _engine_for(python):
    suffix = _run(python, "-c", "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
    return ROOT / "hvd_tf" / f"_libengine{suffix.strip()}"


def _is_current(engine):
    sources = [ROOT / "setup.py", *(ROOT / "hvd_tf" / "_engine").rglob("*.[ch]*")]
    return engine.exists() and engine.stat().st_mtime >= max(x.stat().st_mtime for x in sources)


def _provide_engine(python):
    """In the checkout, as an editable install does. Only its name depends on Python's version."""
    wanted, own = _engine_for(python), _engine_for(sys.executable)
    if not _is_current(wanted) and not _is_current(own):
        _run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", "--force")
    if not _is_current(wanted):
        os.replace(shutil.copy(own, wanted.with_suffix(".tmp")), wanted)


def _first_import(release, python):
    """Compiles our ops and the framework's modules, in one process. Returns the versions."""
    modules = [release.framework, *({release.keras} - {None, "tensorflow.keras"})]
    layer = "hvd_tf._tensorflow" if release.keras else "hvd_tf.torch"
    script = f"""
import json, platform, {layer}
versions = {{name: str(__import__(name).__version__) for name in {modules}}}
print("versions:", json.dumps({{"python": platform.python_version(), **versions}}))
"""
    return json.loads(re.search("versions: (.*)", _run(python, "-c", script))[1])


def prepare(release):
    """Returns the release's Python, which is then ready to run a job, and the versions in it."""
    python = _install(release)
    _provide_engine(python)
    return python, _first_import(release, python)
