"""Tells UCX and Open MPI which network interfaces to use. Each rank does it for its own host."""

import os
import subprocess
from typing import Dict, Sequence

from hvd_tf._core.bootstrap import compat, network

_UCX_DEVICES = "UCX_NET_DEVICES"
# Marks the value of UCX_NET_DEVICES as a launcher's list of interfaces, rather than the user's.
_CHOSEN = "_HVD_TF_INTERFACES"
_MOST_UCX_DEVICES = 64  # it aborts on a longer list
_OPEN_MPI_LISTS = _INCLUDED, _EXCLUDED = "btl_tcp_if_include", "btl_tcp_if_exclude"


def variables(names: Sequence[str]) -> Dict[str, str]:
    """For the ranks of a launcher that was given these interfaces."""
    listed = [_UCX_DEVICES, _CHOSEN, "NCCL_SOCKET_IFNAME"] if names else []
    return dict.fromkeys(listed, ",".join(names))


def choose_for_ucx() -> None:
    """To UCX, an interface's name means TCP. So each list of ours names the RDMA ports too."""
    given = os.environ.get(_UCX_DEVICES)
    if given is None:
        outward, host_only = network.interfaces()
        if not (outward and host_only):
            return
        devices = [*network.rdma_ports(), *outward, "lo"]
    elif given == os.environ.get(_CHOSEN):
        names = given.split(",")
        ports = [port for name in names for port in network.rdma_ports_under(name)]
        # Users name the Ethernet for TCP's sake, and horovodrun leaves InfiniBand on beside it.
        devices = (ports or network.rdma_ports()) + names
    else:
        return
    if len(devices) <= _MOST_UCX_DEVICES and ",".join(devices) != given:
        os.environ[_UCX_DEVICES] = ",".join(devices)
        os.environ.setdefault("UCX_WARN_INVALID_CONFIG", "n")  # of our devices that it cannot use


def choose(library: compat.Library) -> None:
    """Runs before MPI starts."""
    choose_for_ucx()
    if not library.open_mpi or any(f"OMPI_MCA_{name}" in os.environ for name in _OPEN_MPI_LISTS):
        return
    outward, host_only = network.interfaces()
    if outward and host_only and _has_default_lists(library):
        os.environ[f"OMPI_MCA_{_EXCLUDED}"] = ",".join(["127.0.0.1/8", "sppp", *host_only])


def _has_default_lists(library: compat.Library) -> bool:
    """Open MPI's files of parameters may have either list, and it refuses to be given both."""
    for program in library.programs("ompi_info")[:1]:
        command = [program, "--parsable", "--param", "btl", "tcp", "--level", "9"]
        info = subprocess.run(command, capture_output=True, text=True).stdout
        return all(f":{name}:source:default" in info for name in _OPEN_MPI_LISTS)
    return True
