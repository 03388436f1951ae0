"""Starting MPI, and everything that differs between MPI libraries."""

import contextlib
import ctypes
import functools
import json
import os
import re
import socket
import sys
from typing import Any, List, Tuple

import numpy as np

from hvd_tf._core.binding import library

_OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
_OPEN_MPI_DAEMONS = ("orterun", "orted", "prterun", "prted", "prte")
_LAUNCHER_SIZES = (_OPEN_MPI_SIZE, "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


@functools.lru_cache(maxsize=None)
def start() -> Any:
    """Initializes MPI, hands it to the engine, and returns the ``mpi4py.MPI`` module."""
    is_ours = "mpi4py.MPI" not in sys.modules
    MPI = _import()
    if MPI.Is_finalized():
        raise RuntimeError("hvd.init() was called after MPI.Finalize(); MPI cannot start twice.")
    if not MPI.Is_initialized():
        # MPICH and its relatives, whose handles are ints, would abort inside MPI_Init.
        if MPI._sizeof(MPI.Comm) == 4:
            _refuse_launcher(MPI, _OPEN_MPI_SIZE)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if MPI.COMM_WORLD.size == 1:
        for variable in _LAUNCHER_SIZES:
            _refuse_launcher(MPI, variable)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(
            f"hvd_tf needs MPI_THREAD_MULTIPLE, but MPI was started at level {MPI.Query_thread()}. "
            "Leave mpi4py.rc.thread_level at 'multiple', and use an MPI built with threads."
        )
    handles = library.Mpi(
        library=os.fsencode(MPI.__file__),
        world=MPI._handleof(MPI.COMM_WORLD),
        self=MPI._handleof(MPI.COMM_SELF),
        byte=MPI._handleof(MPI.BYTE),
        finalize_at_exit=is_ours,
    )
    library.check(library.engine().hvdtf_adopt_mpi(handles))
    return MPI


def start_over_pmi() -> None:
    """Starts MPI where a Python thread of this process stands in for mpirun."""
    MPI = _import()
    if MPI._sizeof(MPI.Comm) != 4 or MPI.Is_initialized():
        state = "has started already" if MPI.Is_initialized() else "cannot start without mpirun"
        raise RuntimeError(
            f"{version(MPI)} on {socket.gethostname()} {state}. Workers need MPICH "
            "(`pip install mpich`), and must leave starting it to hvd_tf."
        )
    # mpi4py would hold Python's lock, which that thread needs.
    provided = ctypes.byref(ctypes.c_int())
    ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, provided)
    MPI.COMM_WORLD.Barrier()
    unlink_library_segments()


def _import() -> Any:
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
            mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "hvd_tf found no MPI library. Load your cluster's (module load openmpi), install one "
            f"(apt install openmpi-bin), or run `pip install mpich`. mpi4py said: {error}"
        ) from error
    return MPI


def unlink_library_segments() -> None:
    """MPICH 5 removes its shared-memory files only in MPI_Finalize, so a fault would leave them.

    Call it once every rank of the host has started MPI, and so has mapped them.
    """
    with open("/proc/self/maps", "rb") as maps:
        paths = set(re.findall(rb" (/dev/shm/mpich_\w+)\n", maps.read()))
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a neighbour was quicker
            os.unlink(path)


def open_mpi_daemon() -> int:
    """The pid of the Open MPI process that started this rank, or 0.

    When a link is cut, it waits for the other hosts' daemons until TCP gives up.
    """
    pid = os.getppid()
    with contextlib.suppress(OSError):  # /proc may hide other users' processes
        while pid > 1 and _OPEN_MPI_SIZE in os.environ:
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _OPEN_MPI_DAEMONS:
                return pid
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    return 0


def version(MPI: Any) -> str:
    return " ".join(
        MPI.Get_library_version().splitlines()[0].split(",")[0].replace("Version:", "").split()
    )


def describe_library() -> Tuple[str, str]:
    """The path and the version of the library that mpi4py loads. It does not start MPI."""
    MPI = _import()
    with open("/proc/self/maps", "rb") as maps:
        paths = re.findall(rb" (/.*/libmpi(?:ch)?(?:[._-][^/\n]*)?)\n", maps.read())
    return os.fsdecode(paths[0] if paths else MPI.__file__), version(MPI)


def _refuse_launcher(MPI: Any, variable: str) -> None:
    ranks = os.environ.get(variable, "1")
    if ranks == "1":
        return
    raise RuntimeError(
        f"This process is one of {ranks} ({variable}={ranks}), but its launcher does not belong "
        f"to the MPI library that mpi4py loaded ({version(MPI)}), so each process would train "
        "alone. Use that library's mpirun; or, to use the launcher's MPI, `pip uninstall mpich "
        "openmpi` and put that MPI's lib folder on LD_LIBRARY_PATH. "
        f"To run alone on purpose, unset {variable}."
    )


def gather(comm: Any, value: Any) -> List[Any]:
    """Every rank's value. It travels as JSON: mpi4py's own allgather would unpickle."""
    mine = json.dumps(value).encode()
    sizes = np.empty(comm.size, np.intc)
    comm.Allgather(np.array([len(mine)], np.intc), sizes)
    everything = bytearray(int(sizes.sum()))
    comm.Allgatherv(bytearray(mine), [everything, sizes.tolist()])
    ends = np.cumsum(sizes)
    return [json.loads(everything[end - size : end]) for size, end in zip(sizes, ends)]
