"""How an optimizer's ``groups`` option bundles its gradients."""

import numbers
from typing import Any, List, Sequence

import numpy as np

# An op costs about as much as moving this many elements, so from _MANY on, such gradients share
# ops. A group has at most 16 MiB of float32, and usually a small part of that.
SMALL_ELEMENTS, _MANY, _GROUP_SIZE = 4096, 32, 1024


def of_small(sources: Sequence[Any]) -> List[Sequence[Any]]:
    """A value for ``groups``, given the small gradients' sources in an order that ranks share."""
    starts = range(0, len(sources) if len(sources) >= _MANY else 0, _GROUP_SIZE)
    return [sources[start : start + _GROUP_SIZE] for start in starts]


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
