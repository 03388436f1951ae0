"""Warns a job, once, of a framework that is newer than any that has been tested."""

import re
import warnings
from typing import List, Tuple

from hvd_tf._core import job

# The last rows of `scripts/test versions`.
NEWEST = {"TensorFlow": (2, 22), "PyTorch": (2, 16)}

_pending: List[str] = []


def minor_release(version: str) -> Tuple[int, int]:
    """(2, 16) for "2.16.1", and also for a pre-release or a vendor's build of it."""
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def note(framework: str, version: str) -> None:
    """Each framework's layer calls this as it is imported, which may be before or after init."""
    if minor_release(version) > NEWEST[framework]:
        newest = "{}.{}".format(*NEWEST[framework])
        _pending.append(
            f"hvd_tf has been tested up to {framework} {newest}, but this is {version}. "
            f"If something fails, upgrade hvd_tf or install {framework} {newest}."
        )
    warn_on_rank_0()


def warn_on_rank_0() -> None:
    """Does nothing until the process knows its rank."""
    while _pending and job.is_initialized():
        message = _pending.pop(0)
        if job.rank() == 0:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
