"""Finds the mpirun of mpi4py's library, and everything that differs between mpiruns."""

import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, NamedTuple, Tuple

from hvd_tf._core.bootstrap import interfaces, subprocesses
from hvd_tf._core.bootstrap.compat import Library
from hvd_tf._launcher.agent import Agent, mpirun_name, obeyed_variables
from hvd_tf._launcher.plan import HOSTFILE_VARIABLES, Plan

# Open MPI puts this before every piece of output, and we ask Hydra for the same.
TAG = re.compile(rb"\[[\w@.-]+,(\d+)\]<std(?:out|err)>:")
# What could be a tag that a read has cut short, or parted from its padding.
START_OF_TAG = re.compile(rb"\[[\w@.-]*(,\d*(\](<\w*(>:?)?)?)?)?\Z")
# Shell text that gives a rank the variables of Horovod's Gloo launcher.
RANK_VARIABLES = (
    'export HOROVOD_RANK="$OMPI_COMM_WORLD_RANK$PMI_RANK" '
    'HOROVOD_SIZE="$OMPI_COMM_WORLD_SIZE$PMI_SIZE" '
    'HOROVOD_LOCAL_RANK="$OMPI_COMM_WORLD_LOCAL_RANK$MPI_LOCALRANKID" '
    'HOROVOD_LOCAL_SIZE="$OMPI_COMM_WORLD_LOCAL_SIZE$MPI_LOCALNRANKS" '
    'HOROVOD_HOSTNAME="$(uname -n)"'
)
_OF_AN_OUTER_JOB = re.compile(
    r"OMPI_COMM_WORLD_|PMI_(RANK|SIZE|FD|PORT|JOBID)$|MPI_LOCAL|TORCHELASTIC_RUN_ID$"
    r"|PMIX_(RANK|NAMESPACE|SERVER_URI\w*)$|I_MPI_PMI_LIBRARY$"
)
# What Open MPI gives a process that it runs. An mpirun that inherits them exits without a word.
_SET_BY_OPEN_MPI = re.compile(
    r"OMPI_(APP_CTX_NUM_PROCS|UNIVERSE_SIZE)$|ORTE_SCHIZO_DETECTION$|PRTE_LAUNCHED$|PMIX_(?!MCA_)"
    r"|OMPI_MCA_(ess|pmix$|orte_(launch$|ess_|\w+_uri$|\w+_session_dir$|precondition_))"
)
_STAYS_HERE = re.compile(
    r"BASH_FUNC_|OLDPWD$|HOSTNAME$|.*CUDA_VISIBLE_DEVICES|HOROVOD_SECRET_KEY$"
    r"|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES)$|K_MPI_JOB_ROLE$"  # of Kubeflow's launcher
)
# What `--version` prints, for the mpiruns whose flags we know.
_SAYS_OPEN_MPI = re.compile(r"Open ?(MPI|RTE)")
_SAYS_HYDRA = re.compile(r"HYDRA build details|Intel\(R\) MPI")
_OPEN_MPI_CONCURRENT_HOSTS = 128  # its default
# In a process of its own, since importing mpi4py.MPI decides who will finalize it.
_PROBE = """
import json
from hvd_tf._core.bootstrap import mpi
print(json.dumps(mpi.describe_library()))
"""


class Mpirun(NamedTuple):
    path: str
    library: Library

    @property
    def tag_padding(self) -> int:
        """The number of spaces between a tag and its text."""
        return 1 if self.library.open_mpi >= 5 else 0

    @property
    def tags_every_line(self) -> bool:
        """Open MPI 5's raw output has one tag for each read, which may hold several lines."""
        return self.library.open_mpi < 5

    @property
    def grace_seconds(self) -> float:
        """How long to wait for mpirun after a rank has failed.

        Open MPI ends the job itself, and crashes if it is told to while it does.
        """
        return 10 if self.library.open_mpi else 1

    def is_lost_peer(self, status: int) -> bool:
        """Open MPI 5 ends a rank with MPI_ERR_UNKNOWN when a peer's socket closes."""
        return self.library.open_mpi >= 5 and status == 14

    def signal_for_ranks(self, number: signal.Signals) -> signal.Signals:
        """What ranks get when this mpirun is told to stop. Only Hydra passes on Ctrl-C as it is."""
        is_passed_on = number == signal.SIGQUIT or (
            number == signal.SIGINT and not self.library.open_mpi
        )
        return number if is_passed_on else signal.SIGTERM


@functools.lru_cache(maxsize=None)
def find(python: str = sys.executable) -> Mpirun:
    probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode != 0:
        raise RuntimeError(
            probe.stderr.strip().rpartition("\n")[2].partition(": ")[2] or probe.stderr
        )
    library = Library(*json.loads(probe.stdout.splitlines()[-1]))
    for path in library.programs(
        "mpirun.openmpi" if library.open_mpi else "mpiexec.hydra", "mpirun"
    ):
        says = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if (_SAYS_OPEN_MPI if library.open_mpi else _SAYS_HYDRA).search(says):
            return Mpirun(path, library)
    raise RuntimeError(
        f"mpi4py uses {library.version} ({library.path}), but no mpirun of "
        f"{'Open MPI' if library.open_mpi else 'Hydra'} is beside it or on PATH. If this MPI has "
        "another launcher, such as srun or a Cray's mpiexec, start the job with that."
    )


def environment(plan: Plan) -> Dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not _OF_AN_OUTER_JOB.match(name)}
    if "OMPI_APP_CTX_NUM_PROCS" in env:
        env = {name: value for name, value in env.items() if not _SET_BY_OPEN_MPI.match(name)}
    if env.pop(subprocesses.VARIABLE, None):  # a rank has started us
        env = {name: value for name, value in env.items() if name not in subprocesses.TORCH_PLACE}
    env.update(plan.variables)
    env.setdefault("PYTHONUNBUFFERED", "1")
    chosen = interfaces.variables(plan.interfaces)
    if "UCX_NET_DEVICES" in env:  # the user's list of devices is the more exact
        chosen.pop("UCX_NET_DEVICES", None)
    return {**env, **chosen}


def forwarded_names(env: Dict[str, str], agent: Agent) -> List[str]:
    """The variables that other hosts get."""
    names = [name for name in env if name.isidentifier() and not _STAYS_HERE.match(name)]
    # srun sets its own for each node.
    return [name for name in names if not (agent.uses_srun and name.startswith("SLURM"))]


def command(
    mpirun: Mpirun, plan: Plan, agent: Agent, hostfile: Path
) -> Tuple[List[str], Dict[str, str]]:
    """The arguments that come before the program, and the environment."""
    env = environment(plan)
    for name in (*obeyed_variables(), *HOSTFILE_VARIABLES):  # our agent and hostfile follow these
        env.pop(name, None)
    forwarded = forwarded_names(env, agent)
    options_for = _open_mpi if mpirun.library.open_mpi else _hydra
    options = options_for(mpirun.library, plan, agent, hostfile, env, forwarded)
    return [mpirun.path, "-np", str(plan.size), *options, *plan.mpi_arguments], env


def _open_mpi(
    library: Library,
    plan: Plan,
    agent: Agent,
    hostfile: Path,
    env: Dict[str, str],
    forwarded: List[str],
) -> List[str]:
    hostfile.write_text("".join(f"{mpirun_name(h)} slots={n}\n" for h, n in plan.hosts.items()))
    # Through the environment, so that the user's own --mca options win. PRTE is Open MPI 5's.
    settings = {
        "OMPI_MCA_plm_rsh_agent": str(agent.path),
        "PRTE_MCA_plm_ssh_agent": str(agent.path),
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # the agent exists only here
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    }
    if "SLURM_JOB_ID" in env:
        # The hostfile and the agent stand for the allocation, whose task count may be lower.
        for name in ("OMPI_MCA_ras", "OMPI_MCA_plm", "PRTE_MCA_ras", "PRTE_MCA_plm"):
            settings[name] = "^slurm"
    if agent.uses_srun:  # Slurm would kill a daemon that left its step behind
        settings["OMPI_MCA_orte_leave_session_attached"] = "1"
        settings["PRTE_MCA_prte_leave_session_attached"] = "1"
    if len(plan.hosts) > _OPEN_MPI_CONCURRENT_HOSTS:
        # A daemon that stays attached counts as still starting, and mpirun would crash at once.
        for name in ("OMPI_MCA_plm_rsh_num_concurrent", "PRTE_MCA_plm_ssh_num_concurrent"):
            settings[name] = str(len(plan.hosts))
    if plan.interfaces:
        names = ["OMPI_MCA_btl_tcp"]
        if library.open_mpi < 5:
            names.append("OMPI_MCA_oob_tcp")
        elif plan.remote_hosts:  # on one host PRTE needs no network, and it refuses loopback
            names.append("PRTE_MCA_prte")
        settings.update({f"{name}_if_include": ",".join(plan.interfaces) for name in names})
    for name, value in settings.items():
        env.setdefault(name, value)
    # Without "raw", Open MPI 5 holds a progress bar back until a line ends.
    tagging = ["--output", "tag:raw"] if library.open_mpi >= 5 else ["--tag-output"]
    options = ["--allow-run-as-root", *tagging, "--hostfile", str(hostfile)]
    given = {word.lstrip("-") for word in plan.mpi_arguments}
    if "bind-to" not in given:
        options += ["--bind-to", "none"]
    if "map-by" not in given:
        options += ["--map-by", "slot"]
    return options + [word for name in forwarded for word in ("-x", name)]


def _hydra(
    library: Library,
    plan: Plan,
    agent: Agent,
    hostfile: Path,
    env: Dict[str, str],
    forwarded: List[str],
) -> List[str]:
    hostfile.write_text("".join(f"{mpirun_name(h)}:{count}\n" for h, count in plan.hosts.items()))
    options = ["-f", str(hostfile), "-prepend-pattern", "[1,%r]<stdout>:"]
    if not plan.remote_hosts:
        options += ["-localhost", "127.0.0.1"]
    elif "localhost" in plan.hosts and not plan.interfaces:
        # Hydra has the other hosts call back to the name that this one has in the hostfile.
        options += ["-localhost", socket.gethostname()]
    if not {"-launcher", "-bootstrap"} & set(plan.mpi_arguments):
        # Left to itself in an allocation, Hydra would call srun, even for "localhost".
        options += ["-launcher", "ssh", "-launcher-exec", str(agent.path)]
    if plan.interfaces and plan.remote_hosts:
        options += ["-iface", plan.interfaces[0]]
    if library.is_intel:
        # Intel MPI binds ranks by default, and lets a scheduler's counts override the hostfile.
        if not any(name.startswith("I_MPI_PIN") for name in env):
            env["I_MPI_PIN"] = "0"
        env.setdefault("I_MPI_JOB_RESPECT_PROCESS_PLACEMENT", "0")
        options[0] = "-machinefile"  # its -f ignores the counts
    return [*options, "-genvlist", ",".join(forwarded)]
