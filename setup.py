"""Builds the engine. It needs a C++17 compiler, and no TensorFlow, MPI or CUDA headers."""

import glob
import os
import shlex
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from typing import Any, List

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ENGINE = "hvd_tf/_engine"


class BuildEngine(build_ext):
    def run(self) -> None:
        compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
        for command in (compiler, os.environ.get("CXX") or sysconfig.get_config_var("CXX")):
            program = shlex.split(command)[0]
            if shutil.which(program) is None:
                raise SystemExit(
                    f"hvd_tf needs a C++17 compiler, and {program!r} was not found. Install one "
                    "(apt install g++, or dnf install gcc-c++), or name yours in CC and CXX."
                )
        super().run()

    def build_extension(self, extension: Extension) -> None:
        """Setuptools would compile one file at a time."""
        compile_some = self.compiler.compile

        def compile_all(sources: List[str], **options: Any) -> List[str]:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                return list(pool.map(lambda source: compile_some([source], **options)[0], sources))

        self.compiler.compile = compile_all
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildEngine},
    ext_modules=[
        Extension(
            "hvd_tf._libengine",
            sources=sorted(glob.glob(f"{ENGINE}/**/*.cc", recursive=True)),
            depends=sorted(glob.glob(f"{ENGINE}/**/*.h", recursive=True)),
            include_dirs=[ENGINE],
            libraries=["dl", "pthread"],
            language="c++",
            # Contracting a * b + c would give different bits on different processors.
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off"]
            + ["-fvisibility=hidden"],
        )
    ],
)
