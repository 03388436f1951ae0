"""Runs programs/soak.py on a series of layouts, with the usual engine or a sanitized one."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.launch import ROOT, TESTS, Launch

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
    shutil.copytree(ROOT / "hvd_tf", folder / "hvd_tf", ignore=shutil.ignore_patterns("*.so"))
    engine = folder / "hvd_tf" / "_engine"
    compiler = ["g++", "-std=c++17", "-O1", "-g", "-fPIC", f"-fsanitize={checks}"]
    compiler += ["-fno-sanitize-recover=all", f"-I{engine}"]

    def compile_one(source):
        subprocess.run([*compiler, "-c", source, "-o", f"{source}.o"], check=True)
        return f"{source}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, engine.rglob("*.cc")))
    subprocess.run(
        [*compiler, "-shared", *objects, "-o", engine.parent / "_libengine.so"], check=True
    )
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()
        for library in (runtime, "libstdc++.so")
    ]
    variables = [f"LD_PRELOAD={':'.join(preload)}", f"PYTHONPATH={folder}:{TESTS}", options]
    # Sanitizers need a predictable address space, and UCX's own memory hooks collide with theirs.
    return ["setarch", "-R", "env", *variables, "UCX_MEM_EVENTS=no", sys.executable]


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
        for layout in arguments.layouts:
            program = [TESTS / "programs" / "soak.py", count, f"{arguments.seed}-{layout}"]
            start = time.monotonic()
            with Launch(layout, program, python=python) as job:
                status = job.wait(timeout=300 + count / 20)
                print(
                    f"{layout}: {job.output.strip()} ({time.monotonic() - start:.0f} s)", flush=True
                )
            if status != 0:
                sys.exit(f"failed with status {status}")


if __name__ == "__main__":
    main()
