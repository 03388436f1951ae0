"""The settings of an elastic job."""

import dataclasses
import math
import numbers
import os
import random
from typing import Any, Optional, Sequence

_LONGEST_COOLDOWN = 3600
_LONGEST_BACKOFF = 60


@dataclasses.dataclass
class Policy:
    """None stands for the default. Bad values raise ``ValueError``."""

    start_size: int
    min_size: Any = None
    max_size: Any = None
    timeout: Any = None  # for enough workers
    silence: Any = None  # after which a worker counts as frozen
    reset_limit: Any = None
    cooldown_range: Optional[Sequence[float]] = None
    max_restarts: Any = None  # if given, the size is fixed, and a loss starts all workers again

    def __post_init__(self) -> None:
        self.min_size = self.start_size if self.min_size is None else self.min_size
        self.max_size = math.inf if self.max_size is None else self.max_size
        self.reset_limit = math.inf if self.reset_limit is None else self.reset_limit
        self.timeout = _seconds(self.timeout, "HOROVOD_ELASTIC_TIMEOUT", 600, least=0)
        self.silence = _seconds(self.silence, "HOROVOD_GLOO_TIMEOUT_SECONDS", 30, least=1)
        sizes = self.min_size, self.start_size, self.max_size
        if (
            not all(isinstance(n, numbers.Real) for n in sizes)
            or not 1 <= sizes[0] <= sizes[1] <= sizes[2]
        ):
            raise ValueError(
                "The least, the first and the greatest number of workers must be positive and in "
                "that order, but are {!r}, {!r} and {!r}.".format(*sizes)
            )
        cooldown = self.cooldown_range
        if cooldown and not (
            len(cooldown) == 2 and 1 <= cooldown[0] <= cooldown[1] <= _LONGEST_COOLDOWN
        ):
            raise ValueError(
                f"The cooldown range must be a least and a greatest number of seconds, from 1 to "
                f"{_LONGEST_COOLDOWN}, not {list(cooldown)}."
            )

    def cooldown(self, failures: int, had_trained: bool) -> float:
        """How long a slot stays empty after its worker has failed for this many times."""
        growth = 2 ** min(failures - 1, 12)
        if self.cooldown_range:
            least, most = self.cooldown_range
            return min(most, least * (growth + random.random()))
        return 0 if had_trained else min(growth, _LONGEST_BACKOFF)


def _seconds(given: Any, variable: str, default: float, least: float) -> float:
    text = os.environ.get(variable, "").strip() or default if given is None else given
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= least:
        raise ValueError(f"{variable}, or its flag, must be {least} or more seconds, not {text!r}.")
    return seconds
