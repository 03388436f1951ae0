"""Finds the mpirun of mpi4py's library, and everything that differs between mpiruns."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, NamedTuple, Tuple

from hvd_tf._launcher.plan import Plan

# Open MPI puts this before every piece of output, and we ask Hydra for the same.
TAG = re.compile(rb"\[[\w@.-]+,(\d+)\]<std(?:out|err)>:")
# Shell text that gives a rank the variables of Horovod's Gloo launcher.
RANK_VARIABLES = (
    'export HOROVOD_RANK="$OMPI_COMM_WORLD_RANK$PMI_RANK" '
    'HOROVOD_SIZE="$OMPI_COMM_WORLD_SIZE$PMI_SIZE" '
    'HOROVOD_LOCAL_RANK="$OMPI_COMM_WORLD_LOCAL_RANK$MPI_LOCALRANKID" '
    'HOROVOD_LOCAL_SIZE="$OMPI_COMM_WORLD_LOCAL_SIZE$MPI_LOCALNRANKS" '
    'HOROVOD_HOSTNAME="$(uname -n)"'
)
_OF_AN_OUTER_JOB = re.compile(r"OMPI_COMM_WORLD_|PMI_(RANK|SIZE|FD|PORT)$|MPI_LOCAL")
_STAYS_HERE = re.compile(r"BASH_FUNC_|OLDPWD$|.*CUDA_VISIBLE_DEVICES|HOROVOD_SECRET_KEY$")
# In a process of its own, since importing mpi4py.MPI decides who will finalize it.
_PROBE = """
from hvd_tf._core.bootstrap import mpi
print(*mpi.describe_library(), sep="\\n")
"""


class Mpirun(NamedTuple):
    path: str
    open_mpi: int  # its major version, or 0 for MPICH and its relatives

    @property
    def tag_padding(self) -> int:
        return 1 if self.open_mpi >= 5 else 0

    @property
    def grace_seconds(self) -> float:
        """After a rank has failed. Open MPI ends the job itself, and crashes if told to again."""
        return 10 if self.open_mpi else 1


@functools.lru_cache(maxsize=None)
def find(python: str = sys.executable) -> Mpirun:
    probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode != 0:
        raise RuntimeError(
            probe.stderr.strip().rpartition("\n")[2].partition(": ")[2] or probe.stderr
        )
    library, version = probe.stdout.splitlines()[-2:]
    open_mpi = re.match(r"Open MPI v(\d+)", version)
    names = ["mpirun.openmpi", "mpirun"] if open_mpi else ["mpiexec.hydra", "mpirun"]
    beside = [str(folder / "bin" / name) for folder in Path(library).parents for name in names]
    for path in filter(None, map(shutil.which, beside + names)):
        says = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if bool(re.search("Open ?(MPI|RTE)", says)) == bool(open_mpi):
            return Mpirun(path, int(open_mpi[1]) if open_mpi else 0)
    raise RuntimeError(
        f"mpi4py uses {version} ({library}), but its mpirun is not beside it or on PATH."
    )


def command(
    mpirun: Mpirun, plan: Plan, agent: Path, folder: Path
) -> Tuple[List[str], Dict[str, str]]:
    """The arguments that come before the program, and the environment."""
    env = {name: value for name, value in os.environ.items() if not _OF_AN_OUTER_JOB.match(name)}
    env.update(plan.variables)
    env.setdefault("PYTHONUNBUFFERED", "1")
    if plan.interfaces:
        env["NCCL_SOCKET_IFNAME"] = ",".join(plan.interfaces)
    forwarded = [name for name in env if name.isidentifier() and not _STAYS_HERE.match(name)]
    options = (_open_mpi if mpirun.open_mpi else _hydra)(
        plan, agent, folder / "hosts", env, forwarded
    )
    return [mpirun.path, "-np", str(plan.size), *options, *plan.mpi_arguments], env


def _open_mpi(
    plan: Plan, agent: Path, hostfile: Path, env: Dict[str, str], forwarded: List[str]
) -> List[str]:
    hostfile.write_text("".join(f"{name} slots={count}\n" for name, count in plan.hosts.items()))
    # Through the environment, so that the user's own --mca options win. PRTE is Open MPI 5's.
    settings = {
        "OMPI_MCA_plm_rsh_agent": str(agent),
        "PRTE_MCA_plm_ssh_agent": str(agent),
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # the agent exists only here
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    }
    if plan.interfaces:
        for name in ("OMPI_MCA_btl_tcp", "OMPI_MCA_oob_tcp", "PRTE_MCA_prte"):
            settings[f"{name}_if_include"] = ",".join(plan.interfaces)
    for name, value in settings.items():
        env.setdefault(name, value)
    options = ["--allow-run-as-root", "--tag-output", "--hostfile", str(hostfile)]
    given = {word.lstrip("-") for word in plan.mpi_arguments}
    if "bind-to" not in given:
        options += ["--bind-to", "none"]
    if "map-by" not in given:
        options += ["--map-by", "slot"]
    return options + [word for name in forwarded for word in ("-x", name)]


def _hydra(
    plan: Plan, agent: Path, hostfile: Path, env: Dict[str, str], forwarded: List[str]
) -> List[str]:
    hostfile.write_text("".join(f"{name}:{count}\n" for name, count in plan.hosts.items()))
    options = ["-f", str(hostfile), "-prepend-pattern", "[1,%r]<stdout>:"]
    if not plan.remote_hosts:
        options += ["-localhost", "127.0.0.1"]
    elif "-launcher" not in plan.mpi_arguments:
        options += ["-launcher", "ssh", "-launcher-exec", str(agent)]
    if plan.interfaces:
        options += ["-iface", plan.interfaces[0]] if plan.remote_hosts else []
        env.setdefault("UCX_NET_DEVICES", ",".join(plan.interfaces))
    return [*options, "-genvlist", ",".join({*forwarded, "UCX_NET_DEVICES"} & set(env))]
