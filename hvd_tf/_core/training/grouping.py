"""How an optimizer's ``groups`` option bundles its gradients."""

import numbers
from typing import Any, List, Sequence

import numpy as np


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
