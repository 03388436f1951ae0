"""The hosts of a Slurm allocation, and the srun command that reaches them."""

import functools
import os
import re
import subprocess
from typing import List, Optional

from hvd_tf._launcher import hosts

# Starts one process on a node, with all that the job holds there, beside any other step.
SRUN = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--whole", "--mpi=none"]
SRUN += ["--cpu-bind=none", "--export=ALL", "--input=none", "--unbuffered", "--quiet"]
# srun reads these as options. They describe the whole job, and do not fit a step of one task.
JOB_OPTIONS = re.compile(
    r"SLURM_(NTASKS_PER_\w+|CPUS_PER_\w+|GPUS|GPUS_PER_\w+|TRES_PER_\w+|DISTRIBUTION|HOSTFILE"
    r"|CPU_BIND\w*|LABELIO)$|SRUN_CPUS_PER_TASK$"
)


def is_in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ and "SLURM_TASKS_PER_NODE" in os.environ


def slots(ranks: Optional[int]) -> Optional[hosts.Hosts]:
    """The allocation's slots for that many ranks, or None if the job belongs on this machine."""
    is_in_step = "SLURM_STEP_NUM_TASKS" in os.environ
    # Each task of an srun, such as a Ray node, may start a job of its own.
    if not is_in_allocation() or (is_in_step and ranks):
        return None
    names = _expand(os.environ["SLURM_STEP_NODELIST" if is_in_step else "SLURM_JOB_NODELIST"])
    counts = tasks_per_node(os.environ["SLURM_TASKS_PER_NODE"])
    if len(counts) != len(names):
        raise ValueError(
            f"SLURM_TASKS_PER_NODE={os.environ['SLURM_TASKS_PER_NODE']} does not fit the "
            f"allocation's {len(names)} nodes. Name the hosts with -H."
        )
    if ranks and ranks > sum(counts):  # as in a job of one task for each node, with many GPUs
        each, extra = divmod(ranks, len(names))
        counts = [each + (index < extra) for index in range(len(names))]
    # Slurm's name for a node need not be its host name.
    here = os.environ.get("SLURMD_NODENAME")
    is_alias = here is not None and not hosts.is_local(here)
    return {"localhost" if is_alias and name == here else name: n for name, n in zip(names, counts)}


def holds(names: List[str]) -> bool:
    """Whether all these hosts are nodes of the allocation, so that srun can reach them."""
    return is_in_allocation() and set(names) <= set(_expand(os.environ["SLURM_JOB_NODELIST"]))


def tasks_per_node(text: str) -> List[int]:
    """Reads Slurm's notation, in which ``2(x3),1`` stands for 2, 2, 2, 1."""
    counts: List[int] = []
    for entry in text.split(","):
        match = re.fullmatch(r"(\d{1,6})(?:\(x(\d{1,6})\))?", entry.strip())
        if not match:
            raise ValueError(f"SLURM_TASKS_PER_NODE must look like 2(x3),1 but is {text!r}.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


@functools.lru_cache(maxsize=None)  # an elastic job asks for each worker
def _expand(nodes: str) -> List[str]:
    if "[" not in nodes:  # so a job on one node needs no Slurm commands, which containers lack
        return nodes.split(",")
    try:
        command = ["scontrol", "show", "hostnames", nodes]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(f"scontrol is needed to read the node list {nodes}: {error}") from None
    if result.returncode != 0 or not result.stdout.split():
        raise RuntimeError(f"scontrol cannot read the node list {nodes}: {result.stderr.strip()}")
    return result.stdout.split()
