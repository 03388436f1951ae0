"""What a launch is asked to do."""

import dataclasses
import os
from typing import Dict, Optional, Sequence

from hvd_tf._launcher import hosts as host_lists
from hvd_tf._launcher import slurm

# Where Open MPI 4 and 5, MPICH and Intel MPI look for a hostfile. Kubeflow's MPIJob sets one.
HOSTFILE_VARIABLES = (
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
)
# Some versions of Kubeflow leave the slots out of that file, and state them here.
_SLOTS_VARIABLES = ("OMPI_MCA_orte_set_default_slots", "I_MPI_PERHOST")


@dataclasses.dataclass
class Plan:
    hosts: host_lists.Hosts  # ranks by host
    ssh_port: Optional[int] = None
    ssh_identity_file: Optional[str] = None
    interfaces: Sequence[str] = ()
    mpi_arguments: Sequence[str] = ()
    start_timeout: Optional[float] = None
    output_folder: Optional[str] = None
    timestamps: bool = False
    verbose: bool = False
    variables: Dict[str, str] = dataclasses.field(default_factory=dict)

    def on(self, hosts: host_lists.Hosts) -> "Plan":
        return dataclasses.replace(self, hosts=hosts)

    @property
    def size(self) -> int:
        return sum(self.hosts.values())

    @property
    def remote_hosts(self) -> Sequence[str]:
        return [name for name in self.hosts if not host_lists.is_local(name)]


def interface_names(lists: Sequence[str]) -> Sequence[str]:
    return [name.strip() for names in lists for name in names.split(",") if name.strip()]


def is_in_allocation() -> bool:
    """Whether a scheduler has given this job hosts, and so a number of processes."""
    return bool(_lsf_hosts() or _default_hostfile()) or slurm.is_in_allocation()


def _default_hostfile() -> Optional[str]:
    paths = (os.environ.get(name, "") for name in HOSTFILE_VARIABLES)
    return next((path for path in paths if path not in ("", "none")), None)


def _lsf_hosts() -> str:
    words = os.environ.get("LSB_MCPU_HOSTS", "").split()
    return ",".join(map(":".join, zip(words[::2], words[1::2])))


def place(ranks: Optional[int], hosts: Optional[str], hostfile: Optional[str]) -> host_lists.Hosts:
    """How many ranks each host gets."""
    slots = find_slots(ranks, hosts, hostfile)
    return host_lists.fill(slots, ranks or sum(slots.values()))


def find_slots(
    ranks: Optional[int], hosts: Optional[str], hostfile: Optional[str]
) -> host_lists.Hosts:
    if hosts and hostfile:
        raise ValueError(f"Give hosts or a hostfile, not both: got {hosts!r} and {hostfile!r}.")
    if ranks is not None and ranks < 1:
        raise ValueError(f"The number of processes must be at least 1, not {ranks}.")
    if hostfile:
        return host_lists.from_file(hostfile)
    if hosts or _lsf_hosts():
        return host_lists.from_list(hosts or _lsf_hosts())
    # `-np 2` alone means this machine, as with horovodrun, whatever a profile has set for mpirun.
    # But in a pod, the hostfile is the job's allocation.
    takes_default = ranks is None or "KUBERNETES_SERVICE_HOST" in os.environ
    default = _default_hostfile() if takes_default and not slurm.is_in_allocation() else None
    if default:
        counts = (os.environ.get(name, "") for name in _SLOTS_VARIABLES)
        return host_lists.from_file(default, int(next(filter(str.isdecimal, counts), "1")))
    return slurm.slots(ranks) or {"localhost": ranks or 1}
