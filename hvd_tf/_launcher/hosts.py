"""Which hosts a job runs on, as users write them."""

import ipaddress
import re
import socket
from pathlib import Path
from typing import Dict, Iterable, Tuple

Hosts = Dict[str, int]  # slots by destination, as in "node1" or "me@node1", in the order given

_LARGEST_FILE = 4 << 20
_ENTRY = re.compile(
    r"""(?P<user>\w[\w.-]*@)? (?: (?P<host>\w[\w.-]*) | \[(?P<ipv6>[\w:.]+)(?P<zone>%[\w.-]+)?\] )
    (?: \s*:\s*(?P<short>\d{1,9}) | \s+(?:slots|cpu|count)\s*=\s*(?P<long>\d{1,9}) )?
    (?: \s+max[-_]slots\s*=\s*\d+ )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def read_text(path: str, what: str) -> str:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"Cannot read the {what} {str(path)!r} as UTF-8 text: {error}") from None
    if len(text) > _LARGEST_FILE:
        raise ValueError(f"The {what} {str(path)!r} is larger than the limit of 4 MiB.")
    return text


def from_file(path: str, slots: int = 1) -> Hosts:
    return _require_slot(_collect(_lines(read_text(path, "hostfile"), path), path, slots), path)


def from_discovery(text: str, slots: int, source: str) -> Hosts:
    """Unlike in a file, no host at all is an answer, and a repeated line means nothing."""
    if len(text) > _LARGEST_FILE:
        raise ValueError(f"{source} printed more than the limit of 4 MiB.")
    distinct = {
        " ".join(line.lower().split()): (where, line) for where, line in _lines(text, source)
    }
    return _collect(distinct.values(), source, slots)


def _lines(text: str, source: str) -> Iterable[Tuple[str, str]]:
    lines = enumerate(text.split("\n"), 1)
    return ((f"{source}, line {number}", line.partition("#")[0]) for number, line in lines)


def _require_slot(hosts: Hosts, source: str) -> Hosts:
    if not any(hosts.values()):
        raise ValueError(f"{source} names no host with a slot.")
    return hosts


def from_list(text: str) -> Hosts:
    return _require_slot(_collect((("hosts", each) for each in text.split(",")), "hosts"), "hosts")


def _collect(entries: Iterable[Tuple[str, str]], source: str, slots: int = 1) -> Hosts:
    """A bare host has ``slots``, and repeats add up, as in the files that schedulers write."""
    hosts: Hosts = {}
    for where, entry in entries:
        entry = " ".join(entry.split())
        match = _ENTRY.fullmatch(entry)
        if not match and " " in entry and all(map(is_entry, entry.split())):
            raise ValueError(
                f"{where}: {entry[:200]!r} holds several hosts. "
                f"Put {'commas between them' if source == 'hosts' else 'each on its own line'}."
            )
        if entry and not match:
            raise ValueError(
                f"{where}: expected host, host:2 or host slots=2, not {entry[:200]!r}. "
                "A host may be user@host, or an IPv6 address in brackets."
            )
        if match:
            host = match["host"] or _ipv6(match["ipv6"], where)
            name = (match["user"] or "") + host.lower() + (match["zone"] or "")
            hosts[name] = hosts.get(name, 0) + int(match["short"] or match["long"] or slots)
    return _merge_aliases(hosts, source)


def is_entry(word: str) -> bool:
    """Whether it reads as a host. A bare number is more likely a count that lacks its colon."""
    return bool(_ENTRY.fullmatch(word)) and not word.isdecimal()


def _ipv6(text: str, where: str) -> str:
    try:
        return str(ipaddress.IPv6Address(text))
    except ValueError:
        raise ValueError(f"{where}: [{text[:200]}] is not an IPv6 address.") from None


def _merge_aliases(hosts: Hosts, source: str) -> Hosts:
    """All names of this machine become one, since Open MPI refuses a host that is listed twice."""
    local = [name for name in hosts if is_local(name)]
    here = next((name for name in map(without_user, local) if _is_own_name(name)), "localhost")
    merged: Hosts = {}
    destinations: Dict[str, str] = {}
    for name, slots in hosts.items():
        name = here if name in local else name
        first = destinations.setdefault(without_user(name), name)
        if first != name:
            raise ValueError(f"{source} has both {first} and {name}. Use one user for each host.")
        merged[name] = merged.get(name, 0) + slots
    return merged


def without_user(destination: str) -> str:
    return destination.rpartition("@")[2]


def fill(hosts: Hosts, ranks: int) -> Hosts:
    """How many ranks each host gets."""
    if sum(hosts.values()) < ranks:
        raise ValueError(
            f"{ranks} processes were asked for, but the hosts have {sum(hosts.values())} slots. "
            "A host without a number has one."
        )
    filled = {}
    for name, slots in hosts.items():
        if min(slots, ranks):
            filled[name] = min(slots, ranks)
            ranks -= filled[name]
    return filled


def is_local(destination: str) -> bool:
    """Whether it is this machine, which is reached without ssh."""
    name = without_user(destination).lower()
    return name == "localhost" or _is_own_name(name) or _is_own_address(name)


def _is_own_name(name: str) -> bool:
    own = socket.gethostname().lower()
    return name in (own, own.partition(".")[0])


def _is_own_address(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
        if address.is_loopback:
            return True
        # Connecting a datagram socket sends nothing. It only picks the route, and so the source.
        family = socket.AF_INET6 if ":" in name else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((name, 9))
            return probe.getsockname()[0] == name
    except (ValueError, OSError):
        return False
