"""Shards ``predict`` so that the workers' results, end to end, are in the dataset's order."""

import functools
import itertools
from typing import Any, Iterator, List

from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler


class _Blocks(UnrepeatedDistributedSampler):
    def __iter__(self) -> Iterator[int]:
        each, rest = divmod(len(self.dataset), self.num_replicas)  # type: ignore[arg-type]
        first = each * self.rank + min(self.rank, rest)
        return iter(range(first, first + self.num_samples))


@functools.lru_cache(maxsize=None)
def _with_blocks(kind: Any) -> Any:
    is_plain = kind is UnrepeatedDistributedSampler
    return _Blocks if is_plain else type(kind.__name__, (kind, _Blocks), {})


def in_blocks(loader: Any) -> Any:
    """Gives each rank one contiguous block. Lightning's sampler would interleave them."""
    sampler: Any = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    if isinstance(sampler, UnrepeatedDistributedSampler) and not isinstance(sampler, _Blocks):
        sampler.__class__ = _with_blocks(sampler.__class__)
    return loader


def merge(by_rank: List[Any], has_several_loaders: bool) -> Any:
    if by_rank[0] is None:
        return None
    if has_several_loaders:
        return [list(itertools.chain(*parts)) for parts in zip(*by_rank)]
    return list(itertools.chain(*by_rank))
