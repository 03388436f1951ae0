"""Builds special copies of the engine, and the GPU doubles."""

import functools
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.launch import ROOT, TESTS

ENGINE = ROOT / "hvd_tf" / "_engine"
COMPILER = ["g++", "-std=c++17", "-fPIC", "-pthread"]


class EngineCopy:
    """A copy of the package. Jobs use it when their PYTHONPATH is `python_path`."""

    def __init__(self, folder, flags):
        shutil.copytree(ENGINE.parent, folder / "hvd_tf", ignore=shutil.ignore_patterns("*.so"))
        self.python_path = f"{folder}:{TESTS}"
        self.sources = folder / "hvd_tf" / "_engine"
        self._compiler = [*COMPILER, *flags, "-I."]
        self.build(self.sources.rglob("*.cc"))

    def build(self, changed):
        def compile_one(source):
            source = source.relative_to(self.sources)  # so that ccache knows it in any copy
            command = [*self._compiler, "-c", source, "-o", f"{source}.o"]
            subprocess.run(command, check=True, cwd=self.sources)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_one, changed))
        library = self.sources.parent / "_libengine.so"
        objects = self.sources.rglob("*.o")
        subprocess.run([*self._compiler, "-shared", *objects, "-o", library], check=True)


def shared_library(target, *arguments):
    """Compiles each source apart, since ccache cannot cache a command that also links."""
    compiler = [*COMPILER, "-O2", "-fwrapv", "-Wall", "-Wextra", "-Werror", f"-I{ENGINE}"]
    words = [*map(str, arguments)]
    flags = [word for word in words if word.startswith("-") or not word.endswith((".cc", ".so"))]
    objects = {word: f"{target}.{Path(word).stem}.o" for word in words if word.endswith(".cc")}
    for source, compiled in objects.items():
        subprocess.run([*compiler, *flags, "-c", source, "-o", compiled], check=True)
    inputs = [objects.get(word, word) for word in words]
    subprocess.run([*compiler, "-shared", *inputs, "-o", target], check=True)
    return str(target)


@functools.lru_cache(maxsize=None)
def _doubles():
    folder = tempfile.TemporaryDirectory(prefix="hvd")
    cuda = shared_library(Path(folder.name, "cuda.so"), TESTS / "gpu" / "cuda_double.cc")
    nccl = shared_library(Path(folder.name, "nccl.so"), TESTS / "gpu" / "nccl_double.cc", cuda)
    return folder, cuda, nccl


def with_doubles(**more):
    """The environment of a job that takes the doubles for CUDA and NCCL."""
    folder, cuda, nccl = _doubles()
    return {"_HVD_TF_CUDA_DOUBLE": cuda, "HVD_TF_NCCL": nccl, "TMPDIR": folder.name, **more}
