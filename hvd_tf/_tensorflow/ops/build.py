"""Compiles our libraries for TensorFlow on first use, once for each version of it and of ours."""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, List, Sequence

from hvd_tf._core.binding import library
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf

_SHIM = Path(__file__).parents[1] / "shim"
_HEADER = Path(__file__).parents[2] / "_engine" / "hvdtf.h"


@functools.lru_cache(maxsize=None)
def ops() -> Any:
    """The module of raw ops."""
    library.engine()  # the shim links to it
    return tf.load_op_library(shim_path())


@functools.lru_cache(maxsize=None)
def shim_path() -> str:
    return built(_SHIM / "ops.cc", "ops")


def built(source: Path, what: str, link_flags: Sequence[str] = ()) -> str:
    """The library of one source file, whose own headers lie beside it. ``what`` is in it."""
    flags = ["-shared", "-fPIC", "-O2", "-DNDEBUG", *compat.compile_flags()]
    flags += [*tf.sysconfig.get_link_flags(), *link_flags]
    # The digest leaves out the paths, so that two installs of one TensorFlow share a build.
    facts = [tf.version.GIT_VERSION, platform.machine(), platform.libc_ver(), tf.version.VERSION]
    facts += [flag for flag in flags if not flag.startswith(("-I", "-L"))]
    # Builds of one release, such as tensorflow and tensorflow-cpu, export different symbols.
    linked = Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.so*")
    facts += sorted({path.stat().st_size for path in linked})
    digest = hashlib.sha256(repr(facts).encode())
    for path in [_HEADER, *sorted([source, *source.parent.glob("*.h")])]:
        digest.update(path.read_bytes())
    target = _cache_folder() / f"tensorflow-{tf.version.VERSION}-{digest.hexdigest()[:16]}.so"
    if os.path.exists(target):
        return str(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target.with_suffix(".lock"), "w") as lock:
            # The lock only saves work, and some clusters' file systems have none.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _compile(source, what, flags, target)
    except OSError as error:
        raise RuntimeError(
            f"hvd_tf cannot write its compiled TensorFlow {what} to {target.parent} ({error}). "
            "Set HVD_TF_CACHE to a folder that you can write to."
        ) from error
    return str(target)


def _cache_folder() -> Path:
    chosen = os.environ.get("HVD_TF_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hvd_tf")
    return Path(os.path.abspath(os.path.expanduser(chosen or default)))


def _compile(source: Path, what: str, flags: List[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # The draft is this process's own, since the lock may be missing, or hold within one host only.
    draft = target.with_suffix(f".{platform.node()}.{os.getpid()}.tmp")
    command = [*compiler, str(source), f"-I{_HEADER.parent}", "-o", str(draft), *flags]
    print(f"hvd_tf: compiling {what} for TensorFlow {tf.version.VERSION}, once.", file=sys.stderr)
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(
            f"hvd_tf needs a C++ compiler once for each TensorFlow, and cannot run {compiler[0]!r} "
            f"({error.strerror}). Install one (apt install g++), name yours in CXX, or run "
            "`python -m hvd_tf info` on a machine that has one and shares HVD_TF_CACHE."
        ) from error
    if result.returncode != 0:
        raise RuntimeError(
            f"hvd_tf could not compile its {what} for TensorFlow {tf.version.VERSION}. Name a "
            f"C++17 compiler in CXX.\n{' '.join(map(shlex.quote, command))}\n"
            f"{result.stderr[-4000:]}"
        )
    draft.replace(target)
