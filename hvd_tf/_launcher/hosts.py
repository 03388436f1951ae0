"""Which hosts a job runs on, as users write them."""

import re
import socket
from pathlib import Path
from typing import Dict, Iterable, Tuple

Hosts = Dict[str, int]  # slots by name, in the order given

_LARGEST_FILE = 4 << 20
_ENTRY = re.compile(
    r"""(?P<host>\w[\w.-]*)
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


def from_file(path: str) -> Hosts:
    lines = enumerate(read_text(path, "hostfile").split("\n"), 1)
    return _collect(((f"{path}, line {n}", line.partition("#")[0]) for n, line in lines), path)


def from_list(text: str) -> Hosts:
    return _collect((("hosts", entry) for entry in text.split(",")), "hosts")


def _collect(entries: Iterable[Tuple[str, str]], source: str) -> Hosts:
    """A bare host is one slot, and repeats add up, as in the files that schedulers write."""
    hosts: Hosts = {}
    for where, entry in entries:
        entry = " ".join(entry.split())
        match = _ENTRY.fullmatch(entry)
        if entry and not match:
            raise ValueError(
                f"{where}: expected host, host:2 or host slots=2, not {entry[:200]!r}."
            )
        if match:
            name = match["host"].lower()
            hosts[name] = hosts.get(name, 0) + int(match["short"] or match["long"] or 1)
    if not any(hosts.values()):
        raise ValueError(f"{source} names no host with a slot.")
    return hosts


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


def is_local(name: str) -> bool:
    own = socket.gethostname().lower()
    return name in ("localhost", "127.0.0.1", own, own.partition(".")[0])
