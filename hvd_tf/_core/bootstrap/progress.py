"""How far an elastic worker has come. Only this module writes that, and tells the driver."""

import dataclasses
import numbers
from typing import Any, Dict, List, Optional

from hvd_tf._core.bootstrap import driver_link
from hvd_tf._core.bootstrap.driver_link import Message


@dataclasses.dataclass
class _Progress:
    place: Message = dataclasses.field(default_factory=dict)
    first_rank: Optional[int] = None  # what the script saw after its first init
    is_setting_up_alone: bool = False
    syncs: int = 0
    commits: int = 0  # since the last sync
    counters: Dict[str, Any] = dataclasses.field(default_factory=dict)  # at the last sync
    # The driver is told these two when the worker next asks for a place.
    has_advanced: bool = False
    error: Optional[str] = None


_own = _Progress()


def await_place() -> Message:
    """Returns once every rank of the last membership has stopped or died."""
    report = dict(has_advanced=_own.has_advanced, error=_own.error, first_rank=_own.first_rank)
    _own.has_advanced, _own.error = False, None
    _own.place = driver_link.connect().ask("ready", **report)
    if _own.place["kind"] != "assign":
        raise RuntimeError(_own.place["reason"])
    return _own.place


def stage() -> str:
    """What this membership is for. ``_elastic/membership.py`` lists the stages."""
    return _own.place["stage"]


def offers() -> List[Message]:
    """After a restart, the files in which the survivors have left their state."""
    return _own.place["offers"]


def note_start() -> None:
    """``init`` is about to return."""
    if _own.first_rank is None:
        _own.first_rank = _own.place["rank"]
        _own.is_setting_up_alone = _own.place["is_under_way"]


def is_setting_up_alone() -> bool:
    """Whether this worker is new, and the others wait for it to reach ``hvd.elastic.run``."""
    return _own.is_setting_up_alone


def note_end_of_set_up() -> None:
    _own.is_setting_up_alone = False


def note_error(error: Exception) -> None:
    _own.error = str(error)


def note_sync(state: Any) -> None:
    _own.syncs += 1
    _own.commits, _own.counters = 0, _counters(state)
    driver_link.connect().tell("synced", first_rank=_own.first_rank)


def syncs() -> int:
    """How often ``hvd.elastic.run`` has synced. It stays 0 in a job that is not elastic."""
    return _own.syncs


def note_commit(state: Any) -> None:
    """A loop that commits before its step does so once after each sync, even if no step works."""
    _own.commits += 1
    _own.has_advanced |= _own.commits > 1 or _counters(state) != _own.counters


def _counters(state: Any) -> Dict[str, int]:
    return {name: int(x) for name, x in vars(state).items() if isinstance(x, numbers.Integral)}
