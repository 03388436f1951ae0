"""Brings a restarted rank's input back to its place, by reading the batches that it had used."""

import sys
import time
from typing import Any, Callable

from hvd_tf._core import job, objects

# Reading hours of input again would cost more than the restart is worth.
_SECONDS = 20
_BATCHES_BETWEEN_VOTES = 32


def skip(read: Callable[[], Any], count: int) -> None:
    """A collective, so that all ranks drop equally many batches even if the time runs out."""
    deadline = time.monotonic() + _SECONDS
    for done in range(count):
        if done and done % _BATCHES_BETWEEN_VOTES == 0:
            is_late = time.monotonic() > deadline
            if any(objects.allgather_object(is_late, name="<time for skipping input>")):
                if job.rank() == 0:
                    print(
                        f"hvd_tf: in {_SECONDS} s, the input has passed only {done} of the {count} "
                        "batches from before the restart. It goes on from there.",
                        file=sys.stderr,
                    )
                return
        read()
