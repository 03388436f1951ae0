"""Dividing what is left of an epoch among the ranks that are there."""

import itertools
import random
from typing import Any, Dict, Iterator

import torch

from hvd_tf._core import job


class ElasticSampler(torch.utils.data.Sampler):
    """A sampler that goes on, after a reset, with the examples that no rank has used yet.

    Args:
        dataset: Anything with a length.
        shuffle: Whether each epoch has an order of its own.
        seed: The same on every rank.

    Example:
        >>> for index, batch in enumerate(DataLoader(data, 32, sampler=state.sampler)):
        ...     take_step(batch)
        ...     state.sampler.record_batch(index, 32)
        ...     state.commit()
        >>> state.sampler.set_epoch(state.epoch + 1)
    """

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch from its beginning. Call it at the end of the one before."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts one batch of this size from every rank as done."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> Dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divides the rest of the epoch among the present ranks, repeating some to even it out."""
        self.rank, self.num_replicas = job.rank(), job.size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        rest = order[self.processed_num :]
        padded = len(rest) + -len(rest) % self.num_replicas
        own = itertools.islice(itertools.cycle(rest), self.rank, padded, self.num_replicas)
        self.indices = list(own)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)
