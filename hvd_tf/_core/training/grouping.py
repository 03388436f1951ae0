"""The options by which optimizers bundle gradients: into groups, and over passes."""

import numbers
import warnings
from typing import Any, List, Sequence

import numpy as np


def passes(count: Any) -> int:
    if count != int(count) or count < 1:
        raise ValueError(f"backward_passes_per_step must be 1, 2, 3 and so on, not {count!r}.")
    return int(count)


def choose(groups: Any, num_groups: int) -> Any:
    """None, a number of groups, or a list of lists."""
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups.", DeprecationWarning, stacklevel=4)
        groups = num_groups if groups is None else groups
    is_count = isinstance(groups, numbers.Integral) and int(groups) > 0
    if not (groups is None or is_count or isinstance(groups, (list, tuple))):
        raise ValueError(f"groups must be a positive number or lists of variables: {groups!r}.")
    return groups


def cut(indices: List[int], sources: Sequence[Any], groups: Any) -> List[List[int]]:
    """Groups the indices, which point into ``sources``. Those not listed each go alone."""
    if isinstance(groups, numbers.Integral):
        count = max(1, min(int(groups), len(indices)))
        parts = [part.tolist() for part in np.array_split(indices, count)]
    else:
        alone = {id(sources[i]): i for i in indices}
        parts = [[alone.pop(id(x)) for x in listed if id(x) in alone] for listed in groups or []]
        grouped = {i for part in parts for i in part}
        parts += [[i] for i in indices if i not in grouped]
    return [part for part in parts if part]
