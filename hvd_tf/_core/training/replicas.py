"""What the frameworks' checks of replicas share."""

import itertools
import numbers
from typing import Iterator, Optional, Sequence

import numpy as np

SHOWN = 20
MESSAGE = (
    "The replicas differ in {} of their variables: {}. Broadcast the variables at the start, and "
    "reduce every gradient before it is applied."
)


class Schedule:
    def __init__(self, every_n_steps: int) -> None:
        if not isinstance(every_n_steps, numbers.Integral) or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be 1, 2, 3 and so on, not {every_n_steps!r}.")
        self._period: int = every_n_steps
        self._steps: Iterator[int] = itertools.count()

    def is_due(self) -> bool:
        """Counts a step."""
        return next(self._steps) % self._period == 0


def describe(sums: np.ndarray, ranks: Sequence[int], names: Sequence[str]) -> Optional[str]:
    """Takes a row for each rank. Names those that differ from the majority, or else the first."""
    median = np.sort(sums, axis=0)[len(ranks) // 2]
    differs = sums != np.where(2 * (sums == median).sum(axis=0) > len(ranks), median, sums[0])
    lines = [
        f"{name} on rank {', '.join(map(str, itertools.compress(ranks, column)))}"
        for name, column in zip(names, differs.T)
        if column.any()
    ]
    return MESSAGE.format(len(lines), "; ".join(lines[:SHOWN])) if lines else None
