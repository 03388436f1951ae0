"""Starting MPI, under a launcher or from a key-value store."""

import ctypes
import functools
import json
import mmap
import os
import socket
import sys
from typing import Any, Callable, List, Optional

import numpy as np

from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import compat, interfaces, launchers, libfabric, pmi, subprocesses
from hvd_tf._core.bootstrap.store import Store

_is_ours = False  # whether we imported mpi4py.MPI first, and so have to finalize MPI
_is_from_store = False
_store_to_leave: Optional[Store] = None


@functools.lru_cache(maxsize=None)
def start() -> Any:
    """Initializes MPI, hands it to the engine, and returns the ``mpi4py.MPI`` module."""
    MPI = _import()
    if MPI.Is_finalized():
        raise RuntimeError("hvd.init() was called after MPI.Finalize(); MPI cannot start twice.")
    if not MPI.Is_initialized():
        obstacle = subprocesses.obstacle()
        if obstacle:
            raise RuntimeError(obstacle)
        if compat.would_abort_in_init(MPI):
            launchers.refuse_protocol(compat.describe(MPI))
        interfaces.choose(compat.describe(MPI))
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    subprocesses.claim_place()
    libfabric.prefer_systems(compat.describe(MPI))
    if MPI.COMM_WORLD.size == 1 and not _is_from_store:
        compat.unlink_library_segments(is_alone=True)
        launchers.require_size_of_one(compat.describe(MPI))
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
        any_source=MPI.ANY_SOURCE,
        source_index=compat.source_index(MPI),
        finalize_at_exit=_is_ours and not _is_from_store,
    )
    library.check(library.engine().hvdtf_adopt_mpi(handles))
    return MPI


def start_from_store(
    store: Store, rank: int, size: int, host: Optional[str] = None, finalize_at_exit: bool = True
) -> None:
    """Starts MPI with no mpirun. Every rank calls it once, before ``init``.

    Ranks with the same ``host``, by default the host's name, must be able to share memory.
    With ``finalize_at_exit``, each rank waits at exit for the others, as it would under mpirun.
    """
    global _is_from_store, _store_to_leave
    if rank not in range(size):
        raise ValueError(f"The rank must be from 0 to {size - 1}, not {rank!r}.")
    require_startable_from_store()
    MPI = _import()
    compat.forget_outer_launcher(os.environ)
    interfaces.choose(compat.describe(MPI))
    hosts = pmi.exchange_hosts(store, rank, size, host or socket.gethostname())
    pmi.Server(store, rank, hosts).serve_this_process()
    # Through ctypes, because mpi4py would hold the GIL, which the server's thread needs.
    provided = ctypes.byref(ctypes.c_int())
    ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, provided)
    _is_from_store, _store_to_leave = True, store if finalize_at_exit else None
    MPI.COMM_WORLD.Barrier()
    compat.unlink_library_segments()


def require_startable_from_store() -> None:
    MPI = _import()
    if not compat.has_int_handles(MPI) or MPI.Is_initialized():
        state = "has started already" if MPI.Is_initialized() else "cannot start without mpirun"
        raise RuntimeError(
            f"{version(MPI)} on {socket.gethostname()} {state}. Workers need MPICH "
            "(`pip install mpich`), and must leave starting it to hvd_tf."
        )


def has_started() -> bool:
    return _import().Is_initialized()


def finalize_if_from_store(end_threads: Callable[[], None]) -> None:
    """The engine finalizes MPI after Python has ended, which is too late for our PMI server."""
    if _store_to_leave and not start().Is_finalized() and _store_to_leave.leave():
        # MPI_Finalize would end them through our callback. But MPICH turns its locks off before
        # that, so a thread that is inside MPI never unlocks, and destroying the mutex aborts.
        end_threads()
        ctypes.CDLL(start().__file__).MPI_Finalize()


def _import() -> Any:
    global _is_ours
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
            mpi4py.rc.finalize = False
            _is_ours = True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "hvd_tf found no MPI library. Load your cluster's (module load openmpi), install one "
            f"(apt install openmpi-bin), or run `pip install mpich`. mpi4py said: {error}"
        ) from error
    return MPI


def version(MPI: Any) -> str:
    return compat.describe(MPI).version


def describe_library() -> compat.Library:
    """The library that mpi4py loads. It does not start MPI."""
    return compat.describe(_import())


def gather(comm: Any, value: Any) -> List[Any]:
    """Every rank's value. It travels as JSON: mpi4py's own allgather would unpickle."""
    mine = json.dumps(value).encode()
    sizes = np.empty(comm.size, np.intc)
    comm.Allgather(np.array([len(mine)], np.intc), sizes)
    ends = np.cumsum(sizes)
    # Not on the heap, for the reason in the engine's carrier/pages.h.
    everything, own = mmap.mmap(-1, int(ends[-1])), mmap.mmap(-1, len(mine))
    own.write(mine)
    comm.Allgatherv([own, start().BYTE], [everything, sizes.tolist(), start().BYTE])
    return [json.loads(everything[end - size : end]) for size, end in zip(sizes, ends)]
