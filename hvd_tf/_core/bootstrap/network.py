"""This host's network interfaces and RDMA devices, as Linux describes them."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from pathlib import Path
from typing import Dict, List, Set, Tuple

_CLASSES = Path("/sys/class")
_SIOCGIFADDR = 0x8915
_IFF_UP, _IFF_NOARP, _RTF_GATEWAY = 0x1, 0x80, 0x2
_ETHERNET = "1"


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):  # a container may hide it, and interfaces come and go
        return path.read_text().strip()
    return ""


def _flags(folder: Path) -> int:
    return int(_read(folder / "flags") or "0", 16)


def _addresses() -> Dict[str, ipaddress.IPv4Address]:
    """Of the interfaces that are up."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has none
                reply = fcntl.ioctl(asker, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                if _flags(_CLASSES / "net" / name) & _IFF_UP:
                    found[name] = ipaddress.IPv4Address(reply[20:24])
    return found


def _with_gateways() -> Set[str]:
    routes = [line.split() for line in _read(Path("/proc/net/route")).splitlines()[1:]]
    return {route[0] for route in routes if int(route[3], 16) & _RTF_GATEWAY}


def _has_hardware(folder: Path) -> bool:
    """Itself or below it, as a bond or a VLAN has."""
    return (folder / "device").exists() or any(map(_has_hardware, folder.glob("lower_*")))


def _is_paired(folder: Path) -> bool:
    return _read(folder / "iflink") != _read(folder / "ifindex")


def _leads_to_a_guest(folder: Path) -> bool:
    """A veth to a container, or a tap to a virtual machine."""
    return (folder / "tun_flags").exists() or (_is_paired(folder) and not _has_hardware(folder))


def _ends_here(folder: Path) -> bool:
    """A bridge with only guests on it, as Docker's and libvirt's, or a dummy, as Kubernetes'."""
    if (folder / "bridge").exists():
        ports = (folder / "brif").glob("*")
        return all(_leads_to_a_guest(folder.parent / port.name) for port in ports)
    is_ethernet_without_arp = _read(folder / "type") == _ETHERNET and _flags(folder) & _IFF_NOARP
    return bool(is_ethernet_without_arp) and not _has_hardware(folder) and not _is_paired(folder)


def _is_a_card(folder: Path) -> bool:
    """A server's link to its management controller is on USB."""
    return _has_hardware(folder) and (folder / "device" / "subsystem").resolve().name != "usb"


def interfaces() -> Tuple[List[str], List[str]]:
    """Those that lead to other hosts, and the host-only ones. Loopback is in neither.

    Every host may have the same address on a host-only interface. One with a link-local address
    counts as such, unless it is a network card, which may have a cable straight to another host.
    """
    outward: List[str] = []
    host_only: List[str] = []
    gateways = _with_gateways()
    for name, address in _addresses().items():
        if not address.is_loopback:
            folder = _CLASSES / "net" / name
            ends_here = (address.is_link_local and not _is_a_card(folder)) or _ends_here(folder)
            (host_only if ends_here and name not in gateways else outward).append(name)
    return outward, host_only


def rdma_ports() -> List[str]:
    """The active ones, by UCX's names, as in mlx5_0:1."""
    ports = sorted((_CLASSES / "infiniband").glob("*/ports/*"))
    return [f"{p.parents[1].name}:{p.name}" for p in ports if _read(p / "state") == "4: ACTIVE"]


def rdma_ports_under(interface: str) -> List[str]:
    """The active ports of the cards that carry this interface."""
    folder = _CLASSES / "net" / interface
    number = int(_read(folder / "dev_port") or "0") + 1
    ports = {f"{card.name}:{number}" for card in folder.glob("device/infiniband/*")}
    for lower in folder.glob("lower_*"):
        ports.update(rdma_ports_under(lower.name[len("lower_") :]))
    return [port for port in rdma_ports() if port in ports]


def unused_rdma_devices() -> List[str]:
    """Those with an active port that this process has not opened."""
    opened = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # closed meanwhile
            name = os.path.basename(os.readlink(descriptor))
            if name.startswith("uverbs"):
                opened.add(_read(_CLASSES / "infiniband_verbs" / name / "ibdev"))
    return sorted({port.partition(":")[0] for port in rdma_ports()} - opened)
