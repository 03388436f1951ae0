"""Tells a rank from the processes that it starts, which inherit the launcher's variables.

A launcher has one place for each rank, and MPI aborts in a second process that asks for it. Until a
rank has joined the job, a subprocess may take its place, as the program of a wrapper script does.
"""

import contextlib
import functools
import json
import os
import stat
from typing import Iterable, Mapping, Optional

from hvd_tf._core.bootstrap import compat

# Holds what the variables below were in the rank that has joined the job.
VARIABLE = "_HVD_TF_RANK"
# If another launcher has started this process since, one of these differs, or PMI_FD is open.
_OF_A_LAUNCHER = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "HOROVOD_SIZE")
TORCH_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OF_PYTORCH = (*TORCH_PLACE, "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_OWN_JOB = "To run it as a job of its own, start it with `hvdrun -np 1`."

_rank_pid = 0


def claim_place() -> None:
    """For a rank that has joined the job, or has changed its variables since."""
    global _rank_pid
    if not any(map(os.environ.get, _OF_A_LAUNCHER)):
        return
    _rank_pid = os.getpid()
    values = {name: os.environ.get(name) for name in (*_OF_A_LAUNCHER, *_OF_PYTORCH)}
    os.environ[VARIABLE] = json.dumps({**values, "had_torch_place": _had_torch_place()})
    if _has_pmi_socket():  # os.system would pass it on
        os.set_inheritable(int(os.environ["PMI_FD"]), False)


def is_child_of_rank() -> bool:
    """Whether a process above this one holds the place that the launcher's variables name."""
    return _are_inherited(_OF_A_LAUNCHER, os.environ) and not _has_pmi_socket()


def is_no_rank() -> bool:
    """Whether it is such a child, and no launcher of PyTorch's has given it a place either.

    Under torchrun, the ranks' subprocesses may form a group from the variables that they inherit.
    """
    if not is_child_of_rank() or json.loads(os.environ[VARIABLE])["had_torch_place"]:
        return False
    # accelerate sets the port after the rank has joined.
    names = [name for name in _OF_PYTORCH if name in os.environ and name != "MASTER_PORT"]
    return _are_inherited(names, os.environ)


def obstacle() -> Optional[str]:
    """Why MPI cannot start in this process, if it cannot."""
    if is_child_of_rank():
        return _taken()
    is_pmi_innermost = compat.OPEN_MPI_SIZE not in os.environ and "PMIX_RANK" not in os.environ
    if "PMI_FD" in os.environ and is_pmi_innermost and not _has_pmi_socket():
        return (
            "This process has a rank's variables, but not its connection to the launcher "
            f"(PMI_FD={os.environ['PMI_FD']}), so it cannot join the job. If it is meant to be the "
            f"rank, start it with exec, or with subprocess's close_fds=False. {_OWN_JOB}"
        )
    return None


def require_free_place_in_store(variables: Mapping[str, str]) -> None:
    """PyTorch's store would take this process for the rank, and wait for its peers."""
    if _are_inherited(_OF_PYTORCH, variables):
        raise RuntimeError(_taken())


@functools.lru_cache(maxsize=None)
def _had_torch_place() -> bool:
    """As at the first call, since our back end sets these variables afterwards."""
    return all(map(os.environ.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR")))


def _taken() -> str:
    return (
        "This process is a subprocess of a rank, whose variables it has inherited, so it cannot "
        f"join the job. {_OWN_JOB}"
    )


def _are_inherited(names: Iterable[str], variables: Mapping[str, str]) -> bool:
    if VARIABLE not in os.environ or _rank_pid == os.getpid():
        return False
    of_rank = json.loads(os.environ[VARIABLE])
    return all(variables.get(name) == of_rank.get(name) for name in names)


def _has_pmi_socket() -> bool:
    """A socket that Python has opened under the same number is not inheritable."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor)
    return False
