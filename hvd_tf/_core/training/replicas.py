"""What the frameworks' checks of replicas share."""

import itertools
import numbers
from typing import Any, Iterator, Optional, Sequence

import numpy as np

SHOWN = 20
MESSAGE = (
    "The replicas differ in {} of their variables: {}. Broadcast the variables at the start, and "
    "reduce every gradient before it is applied."
)
REPAIRED = (
    "The replicas differed in {} of their variables, which now have the values of rank {}: {}. "
    "Broadcast the variables at the start, and change them alike on all ranks. If they are meant "
    "to differ, pass check_replicas=False to DistributedOptimizer."
)
# An optimizer checks its replicas after this update, which leaves time for a script that broadcasts
# after its first steps, and from there once in a period. Both count updates, never time, so that
# all ranks check together.
FIRST_CHECK, PERIOD = 8, 2000


def is_due(updates: int) -> bool:
    """Whether an optimizer checks its replicas once it has made this many updates."""
    return updates % PERIOD == FIRST_CHECK


def rounding_limit(epsilon: float) -> float:
    """The difference, relative to a variable's largest element, that rounding can explain."""
    return epsilon**0.5


class Schedule:
    def __init__(self, every_n_steps: int) -> None:
        if not isinstance(every_n_steps, numbers.Integral) or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be 1, 2, 3 and so on, not {every_n_steps!r}.")
        self._period: int = every_n_steps
        self._steps: Iterator[int] = itertools.count()

    def is_due(self) -> bool:
        """Counts a step."""
        return next(self._steps) % self._period == 0


def outvoted(sums: Any, voters: Any, xp: Any = np) -> Any:
    """Marks the checksums that differ from their column's majority, or else from its first.

    ``sums`` has a row for each of the ``voters`` ranks. ``xp`` gives NumPy's functions, or ops of
    the same names, so that a graph can hold the vote.
    """
    median = xp.sort(sums, axis=0)[voters // 2]  # any majority includes the median
    holders = xp.count_nonzero(xp.equal(sums, median), axis=0)
    return xp.not_equal(sums, xp.where(2 * holders > voters, median, sums[0]))


def describe(sums: np.ndarray, ranks: Sequence[int], names: Sequence[str]) -> Optional[str]:
    """Names the variables that differ, and the ranks that were outvoted. None if all agree."""
    lines = [
        f"{name} on rank {', '.join(map(str, itertools.compress(ranks, column)))}"
        for name, column in zip(names, outvoted(sums, len(ranks)).T)
        if column.any()
    ]
    return MESSAGE.format(len(lines), "; ".join(lines[:SHOWN])) if lines else None
