"""Runs programs/soak.py on a series of layouts, with the usual engine or a sanitized one."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.build import EngineCopy, with_doubles
from harness.launch import TESTS, Launch

SANITIZERS = {
    "thread": (
        "thread",
        "libtsan.so",
        "TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1",
    ),
    "address": ("address,undefined", "libasan.so", "ASAN_OPTIONS=detect_leaks=0"),
}


def sanitized_python(name, folder):
    """Builds a copy of the package, and returns the command that runs Python with it."""
    checks, runtime, options = SANITIZERS[name]
    copy = EngineCopy(folder, ["-O1", "-g1", f"-fsanitize={checks}", "-fno-sanitize-recover=all"])
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()
        for library in (runtime, "libstdc++.so")
    ]
    variables = [f"LD_PRELOAD={':'.join(preload)}", f"PYTHONPATH={copy.python_path}", options]
    # Sanitizers need a predictable address space, and UCX's own memory hooks collide with theirs.
    return ["setarch", "-R", "env", *variables, "UCX_MEM_EVENTS=no", sys.executable]


def launch(layout, program, timeout, **options):
    start = time.monotonic()
    with Launch(layout, program, **options) as job:
        status = job.wait(timeout)
        print(f"{layout}: {job.output.strip()} ({time.monotonic() - start:.0f} s)", flush=True)
    if status != 0:
        sys.exit(f"failed with status {status}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectives", type=int, default=14_000, help="in all")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--sanitize", choices=SANITIZERS)
    parser.add_argument("layouts", nargs="*", default="2345678", help="3 ranks, or hosts as 2+1")
    arguments = parser.parse_args()
    count = -(-arguments.collectives // len(arguments.layouts))
    with tempfile.TemporaryDirectory() as folder:
        python = [sys.executable]
        if arguments.sanitize:
            python = sanitized_python(arguments.sanitize, Path(folder))
        programs = TESTS / "programs"
        for layout in arguments.layouts:
            program = [programs / "soak.py", count, f"{arguments.seed}-{layout}"]
            launch(layout, program, 300 + count / 20, python=python)
        if arguments.sanitize:
            program = [programs / "gpu_values.py", "--dtypes", "int16", "float32"]
            launch(2, program, 600, python=python, env=with_doubles())


if __name__ == "__main__":
    main()
