"""A small allreduce by which the ranks agree on what to do next."""

import itertools
from typing import List, Sequence, Tuple

import torch

from hvd_tf._core import job, reductions
from hvd_tf._core.process_sets import ProcessSet
from hvd_tf._torch.ops import allreduce
from hvd_tf._torch.ops.reduction import Reduction


def highest(
    parts: Sequence[Sequence[int]], name: str, process_set: ProcessSet
) -> Tuple[List[List[int]], List[int]]:
    """Returns each value's maximum over the ranks, and the ranks that have called ``join``."""
    parts = [*parts, [rank == job.rank() for rank in process_set.ranks]]
    mine = torch.tensor(list(itertools.chain(*parts)), dtype=torch.int64, device="cpu")
    how = Reduction(name, reductions.Max, process_set)
    values = iter(allreduce.start([mine], how, inline_progress=True).result()[0].tolist())
    *results, present = (list(itertools.islice(values, len(part))) for part in parts)
    return results, [rank for rank, is_here in zip(process_set.ranks, present) if not is_here]
