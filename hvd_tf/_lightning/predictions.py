"""Shards ``predict`` so that the workers' results, end to end, are in the dataset's order."""

import functools
import itertools
from typing import Any, Iterator, List

from hvd_tf._lightning import compat


class _Blocks:
    def __iter__(self: Any) -> Iterator[int]:
        each, rest = divmod(len(self.dataset), self.num_replicas)
        first = each * self.rank + min(self.rank, rest)
        return iter(range(first, first + self.num_samples))


@functools.lru_cache(maxsize=None)
def _with_blocks(kind: Any, plain: Any) -> Any:
    """Puts our order just above the plain sampler's, so that a subclass's ``super()`` gets it."""
    if kind is plain:
        return type(plain.__name__, (_Blocks, plain), {})
    return type(kind.__name__, (kind, _with_blocks(plain, plain)), {})


def in_blocks(loader: Any, package: str) -> Any:
    """Gives each rank one contiguous block. Lightning's sampler would interleave them."""
    plain = compat.find(package, "overrides.distributed.UnrepeatedDistributedSampler")
    batches = getattr(loader, "batch_sampler", None)  # over a stream it has no length, nor truth
    sampler: Any = getattr(loader if batches is None else batches, "sampler", None)
    if isinstance(sampler, plain) and not isinstance(sampler, _Blocks):
        sampler.__class__ = _with_blocks(sampler.__class__, plain)
    return loader


def merge(by_rank: List[Any], has_several_loaders: bool) -> Any:
    if by_rank[0] is None:
        return None
    if has_several_loaders:
        return [list(itertools.chain(*parts)) for parts in zip(*by_rank)]
    return list(itertools.chain(*by_rank))
