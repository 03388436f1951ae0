"""The environment variables that users set."""

import math
import os
from typing import NamedTuple, Optional, Tuple

_REPORT_SECONDS = 60.0
_DEADLOCK_SECONDS = 600.0
_STOP_SECONDS = 30.0  # what Slurm and Kubernetes allow between SIGTERM and SIGKILL
STOP_VARIABLE = "HVD_TF_STOP_TIME_SECONDS"
_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH.update({"": False, "0": False, "false": False, "no": False, "off": False})


class StallLimits(NamedTuple):
    """In seconds; infinity means never."""

    report: float
    deadlock: float  # for a rank that is not responding, or when every rank waits
    limit: float  # for any wait


def stall_limits() -> StallLimits:
    report = _seconds("HOROVOD_STALL_CHECK_TIME_SECONDS")
    limit = _seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")
    if _switch("HOROVOD_STALL_CHECK_DISABLE"):
        return StallLimits(math.inf, math.inf, math.inf)
    if report is None:
        report = _REPORT_SECONDS
    if limit is None:
        return StallLimits(report, _DEADLOCK_SECONDS, math.inf)
    return StallLimits(report, math.inf, limit)


def stop_seconds() -> float:
    """How long ranks may take to finish after a signal has told the job to stop."""
    return _seconds(STOP_VARIABLE) or _STOP_SECONDS


def dynamic_process_sets() -> bool:
    return _switch("HOROVOD_DYNAMIC_PROCESS_SETS")


def timeline() -> Tuple[str, bool]:
    """The file, if any, and whether to mark each batch."""
    return os.environ.get("HOROVOD_TIMELINE", ""), _switch("HOROVOD_TIMELINE_MARK_CYCLES")


def _seconds(name: str) -> Optional[float]:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{name} must be a number of seconds, or 0 for never, not {text!r}.")
    return seconds or math.inf


def _switch(name: str) -> bool:
    text = os.environ.get(name, "").strip()
    if text.lower() not in _SWITCH:
        raise ValueError(f"{name} must be 1 or 0, not {text!r}.")
    return _SWITCH[text.lower()]
