"""Reads the collectives out of a timeline, whose last line a crash may have cut."""

import json
from pathlib import Path
from typing import List, NamedTuple


class Event(NamedTuple):
    """One rank's part of one collective. Times are in seconds."""

    tensor: str
    rank: int
    set: int
    number: int  # the same on all of the set's ranks
    bytes: int
    called: float
    started: float
    finished: float
    host: str = ""


def read(path: Path) -> List[Event]:
    events, hosts, damaged = [], {}, None
    with open(path, encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            line = line.strip().rstrip(",")
            if damaged and line not in ("", "]"):
                raise ValueError(f"{path} is no timeline of hvd_tf, or line {damaged} is damaged.")
            try:
                if line not in ("", "[", "]") and '"name":"NEGOTIATE_' not in line:
                    event = json.loads(line)
                    if "tensor" in event.get("args", ()):
                        events.append(_parse(event))
                    elif event.get("name") == "thread_name":
                        row, _, hosts[row] = event["args"]["name"].partition(" on ")
            except (ValueError, KeyError, TypeError, AttributeError):
                damaged = number
    if not events:
        raise ValueError(f"{path} holds no collective that hvd_tf recorded.")
    return [event._replace(host=hosts.get(f"rank {event.rank}", "")) for event in events]


def _parse(event: dict) -> Event:
    args, started = event["args"], event["ts"] / 1e6
    counts = [int(args[name]) for name in ("rank", "set", "number", "bytes")]
    times = [started - args["waited"] / 1e6, started, started + event["dur"] / 1e6]
    return Event._make([str(args["tensor"]), *counts, *times, ""])
