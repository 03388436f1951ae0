"""Everything that differs between MPI libraries. For their mpiruns, see ``_launcher/compat.py``."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, List, MutableMapping, NamedTuple, Optional, Sequence

OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
PMI_SIZE = "PMI_SIZE"
_OPEN_MPI_DAEMONS = ("orterun", "orted", "prterun", "prted", "prte")
# Open MPI keeps negative tags for itself: no receive of a script matches one, even with
# MPI_ANY_TAG. Its own tags start at -7.
_OPEN_MPI_PRIVATE_TAG = -5
# Differs from the engine's tags, for a library that makes communicators with plain messages.
_GROUP_TAG = 1000
_UCP_MAX_THREAD_LEVEL, _UCS_THREAD_MODE_MULTI = 1, 2


class Library(NamedTuple):
    """The MPI library that mpi4py loaded."""

    path: str
    banner: str  # what MPI_Get_library_version returns

    @property
    def version(self) -> str:
        return " ".join(self.banner.splitlines()[0].split(",")[0].replace("Version:", "").split())

    @property
    def open_mpi(self) -> int:
        """Open MPI's major version, or 0 for MPICH and its relatives."""
        match = re.search(r"Open MPI v(\d+)", self.banner)
        return int(match[1]) if match else 0

    @property
    def is_intel(self) -> bool:
        return self.banner.startswith("Intel")

    @property
    def size_variable(self) -> str:
        """The variable in which this library's own launcher states the job's size."""
        return OPEN_MPI_SIZE if self.open_mpi else PMI_SIZE

    @property
    def srun_plugin(self) -> str:
        """The value of ``srun --mpi=`` that starts this library."""
        return "pmix" if self.open_mpi or "pmix" in self.banner else "pmi2"

    def programs(self, *names: str) -> List[str]:
        """The programs of these names that exist: first those beside the library, then on PATH."""
        folders = Path(self.path).parents
        beside = [str(folder / "bin" / name) for folder in folders for name in names]
        return [path for path in map(shutil.which, [*beside, *names]) if path]


def describe(MPI: Any) -> Library:
    """Works before MPI has started."""
    with open("/proc/self/maps", "rb") as maps:
        paths = re.findall(rb" (/.*/libmpi(?:ch)?(?:[._-][^/\n]*)?)\n", maps.read())
    return Library(os.fsdecode(paths[0] if paths else MPI.__file__), MPI.Get_library_version())


def has_int_handles(MPI: Any) -> bool:
    """True for MPICH and its relatives, which are the libraries that speak PMI-1."""
    return MPI._sizeof(MPI.Comm) == 4


def would_abort_in_init(MPI: Any) -> bool:
    """Whether this process's launcher speaks a protocol at which MPI_Init aborts, unexplained."""
    library, env = describe(MPI), os.environ
    offers_pmix, offers_pmi = "PMIX_RANK" in env, "PMI_FD" in env
    if has_int_handles(MPI):
        lacks_pmix = library.banner.startswith("MPICH") and "pmix" not in library.banner
        return not offers_pmi and (OPEN_MPI_SIZE in env or (offers_pmix and lacks_pmix))
    is_under_srun = "SLURM_STEP_NUM_TASKS" in env and OPEN_MPI_SIZE not in env
    return is_under_srun and not offers_pmix and _lacks_slurm_pmi(library)


def _lacks_slurm_pmi(library: Library) -> bool:
    """Before version 5, Open MPI under srun needs PMIx, unless it was built with Slurm's PMI."""
    if not 0 < library.open_mpi < 5:
        return False
    for program in library.programs("ompi_info")[:1]:
        info = subprocess.run([program, "--parsable"], capture_output=True).stdout
        return b"mca:pmix:" in info and not re.search(rb"mca:pmix:(s1|s2|cray):", info)
    return False


def drops_ucx(library: Library) -> bool:
    """Whether this is an Open MPI whose UCX lacks threads, and so is of no use to it here."""

    class Attributes(ctypes.Structure):  # ucp_lib_attr_t
        _fields_ = [("field_mask", ctypes.c_uint64), ("max_thread_level", ctypes.c_int)]

    # UCX is linked to the library itself, or to a component in one of these folders.
    components = sorted(Path(library.path).parent.glob("openmpi*/**/mca_pml_ucx.so"))
    for path in [library.path, *map(str, components)] if library.open_mpi else []:
        with contextlib.suppress(OSError, AttributeError):  # it has no UCX, or one too old to ask
            attributes = Attributes(_UCP_MAX_THREAD_LEVEL)
            if ctypes.CDLL(path).ucp_lib_query(ctypes.byref(attributes)) == 0:
                return attributes.max_thread_level < _UCS_THREAD_MODE_MULTI
    return False


def create_group(MPI: Any, comm: Any, ranks: Sequence[int]) -> Any:
    """A communicator of these ranks of ``comm``, in this order. Only they call it.

    Open MPI makes it with plain messages on ``comm``, which can match a script's own sends and
    receives. Its public function refuses a private tag, so we call the one behind it.
    """
    group = comm.group.Incl(ranks)
    create = getattr(ctypes.CDLL(MPI.__file__), "ompi_comm_create_group", None)
    if create is None:
        return comm.Create_group(group, _GROUP_TAG)
    result = MPI.Intracomm()
    create.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    handles = MPI._handleof(comm), MPI._handleof(group)
    code = create(*handles, _OPEN_MPI_PRIVATE_TAG, MPI._addressof(result))
    if code != 0:
        raise RuntimeError(f"Open MPI could not make a communicator of {ranks}: error {code}.")
    return result


def has_mpi_launcher() -> bool:
    """Whether mpirun, or srun with an MPI plugin, started this process or one above it."""
    return not {OPEN_MPI_SIZE, PMI_SIZE, "PMIX_RANK"}.isdisjoint(os.environ)


def forget_outer_launcher(env: MutableMapping[str, str]) -> None:
    """Removes the variables with which MPI would look for a launcher other than our PMI server."""
    for name in list(env):
        if re.match("PMIX?_|OMPI_COMM_WORLD_|MPI_LOCAL|I_MPI_PMI", name):
            del env[name]


def unlink_library_segments(is_alone: bool = False) -> None:
    """MPICH 5 removes its shared-memory files only in MPI_Finalize, so a fault would leave them.

    Call it once every rank of the host has started MPI, and so has mapped them. Open MPI 5
    leaves its file to mpirun to remove, so a process that runs alone removes that one too.
    """
    prefix = b"(?:mpich_|sm_segment)" if is_alone else b"mpich_"
    with open("/proc/self/maps", "rb") as maps:
        paths = set(re.findall(rb" (/dev/shm/%s[\w.-]+)\n" % prefix, maps.read()))
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another rank has removed it already
            os.unlink(path)


def open_mpi_daemon() -> Optional[int]:
    """The pid of the Open MPI process that started this rank.

    When a link is cut, that process waits for the other hosts' daemons until TCP gives up, so the
    engine has to end it.
    """
    pid = os.getppid()
    with contextlib.suppress(OSError):  # /proc may hide other users' processes
        while pid > 1 and OPEN_MPI_SIZE in os.environ:
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _OPEN_MPI_DAEMONS:
                return pid
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    return None


def source_index(MPI: Any) -> int:
    """Where this library's MPI_Status, seen as ints, holds the source."""
    status, marker = MPI.Status(), 0x5EED
    status.Set_source(marker)
    ints: Any = ctypes.c_int * (MPI._sizeof(status) // ctypes.sizeof(ctypes.c_int))
    return list(ints.from_address(MPI._addressof(status))).index(marker)
