"""Carries the training state from a job's survivors to its next attempt.

When a worker is lost, each survivor writes a snapshot to a file that its supervisor keeps open, and
ends. All ranks then run the script again, and get the newest snapshot in ``init``. A framework's
part decides what is in it, and whether the script has come back to the right step.
"""

import contextlib
import os
import pickle
import sys
import threading
from typing import Any, Callable, NamedTuple, NoReturn, Optional, Sequence

from hvd_tf._core import job, objects
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import driver_link
from hvd_tf._core.bootstrap.driver_link import Message

VARIABLE = "_HVD_TF_HANDOVER"  # the path of this worker's file
_NAME = "<state from before the restart>"


class Obstacle(Exception):
    """Why the state cannot be handed over. The text follows the word "since"."""


class Snapshot(NamedTuple):
    owner: str  # the training that it belongs to
    steps: int  # the survivor that has taken the most hands over
    label: str  # for the user, as in "step 7"
    contents: Any


class Received(NamedTuple):
    snapshot: Snapshot
    rank: int  # that took it


# Gives None if it has nothing newer than what this process began with.
Source = Callable[[], Optional[Snapshot]]

_source: Optional[Source] = None
_obstacle: Optional[str] = None
_received: Optional[Received] = None
_stopping = threading.Lock()


def is_on() -> bool:
    return VARIABLE in os.environ and driver_link.exists()


def receive(offers: Sequence[Message]) -> None:
    """A collective. Takes the first of the files that still exists."""
    global _received
    if not offers:
        return
    mine = [x for x in offers if x["rank"] == job.rank() and _identity(x["path"]) == x["identity"]]
    has_file = objects.allgather_object(bool(mine), name=_NAME)
    rank = next((offer["rank"] for offer in offers if has_file[offer["rank"]]), None)
    if rank is None:
        stop(refusal="the survivors' files are gone")
    data = b""
    if rank == job.rank():
        with open(mine[0]["path"], "rb") as file:
            data = file.read()
    _received = Received(pickle.loads(objects.gather_bytes(data, _NAME)[rank]), rank)


def claim(owner: str) -> Optional[Received]:
    """What was handed over, if it belongs to this training."""
    global _received
    if _received is None or _received.snapshot.owner != owner:
        return None
    found, _received = _received, None
    return found


def hold(source: Source) -> None:
    """Training begins. A script runs from its first line again, so only its first can resume."""
    global _source
    if _received is not None:
        stop(refusal=f"the script has not come back to {_received.snapshot.owner}")
    if _source is not None:
        rule_out("the script trains more than once, and had finished its first training")
    _source = source


def rule_out(reason: str) -> None:
    global _obstacle
    _obstacle = _obstacle or reason


def settle(problem: Optional[str]) -> None:
    """A collective before the first step. After a problem on any rank, all start again."""
    problems = list(filter(None, objects.allgather_object(problem, name=_NAME)))
    if problems:
        stop(refusal=problems[0])


def note_progress() -> None:
    """Every rank now has a newer state than the one that was handed over."""
    driver_link.connect().tell("trains")


def has_lost_peer() -> bool:
    return is_on() and library.engine().hvdtf_query(b"has_failed", 0) == 1


def stop(error: Optional[str] = None, refusal: Optional[str] = None) -> NoReturn:
    """Hands over what this rank has, and waits to be killed. The script does not run on."""
    with _stopping:
        report: Message = dict(error=error, refusal=refusal, obstacle=refusal or _obstacle)
        try:
            report["offer"] = None if report["obstacle"] else _write()
        except Obstacle as obstacle:
            report["obstacle"] = str(obstacle)
        except Exception as failure:  # a full disk, say
            report["obstacle"] = f"rank {os.environ['HOROVOD_RANK']} could not save: {failure!r}"
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        driver_link.connect().tell("stopped", **report)
        while True:
            threading.Event().wait()


def _write() -> Optional[Message]:
    snapshot, path = _source() if _source else None, os.environ[VARIABLE]
    if snapshot is None:
        return None
    with open(path, "wb") as file:
        pickle.dump(snapshot, file, 4)
    return dict(steps=snapshot.steps, label=snapshot.label, path=path, identity=_identity(path))


def _identity(path: str) -> Optional[str]:
    """The path holds a process id, which another process may have got since."""
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns}"
