"""``sync_every`` in PyTorch. ``_core/training/local_steps.py`` has the terms."""

import dataclasses
import itertools
import weakref
from typing import Any, Dict, List, Sequence, Set

import torch

from hvd_tf._core import reductions
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.training import local_steps
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch import compat, compression
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training.low_rank import ErrorFeedback, allreduce_all
from hvd_tf._torch.training.replica import Replica


class Rounds:
    """Those of one optimizer. Its replica keeps them, so that a ``join`` can finish the last."""

    def __init__(self, options: ReductionOptions, replica: Replica) -> None:
        self._options = dataclasses.replace(options, groups=None)  # which hold parameters
        self._replica = weakref.proxy(replica)
        self._feedback = options.low_rank and ErrorFeedback(options.low_rank)
        self._has_anchors = options.compression is not compression.Compression.none
        # These go by the id of a parameter.
        self._anchors: Dict[int, torch.Tensor] = {}
        self._versions: Dict[int, int] = {}  # as the optimizer or the last round left them
        self._moved: Set[int] = set()
        self._updates = [0]  # a list, for the finalizer to hold
        weakref.finalize(self, _warn, self._updates, options.sync_every)

    @property
    def updates(self) -> int:
        """Those of the unfinished round."""
        return self._updates[0]

    def before_update(self, weights: Sequence[torch.Tensor]) -> None:
        if self._replica.follow_job():  # a new elastic worker counts from its own start
            self.restart()
            self._anchors.clear()
        for weight in weights:
            if self._versions.get(id(weight)) != compat.version_of(weight):
                self._anchors.pop(id(weight), None)
        self._note_versions(weights)

    def after_update(self, weights: Sequence[torch.Tensor]) -> None:
        """A step that a loss scaler has skipped counts too, since other ranks may have taken it."""
        # Some rules write through `.data`, and some hooks clear the gradients.
        self._moved.update(
            id(weight)
            for weight in weights
            if weight.grad is not None
            or self._versions.get(id(weight)) != compat.version_of(weight)
        )
        self._note_versions(weights)
        self._updates[0] += 1
        if self.updates >= self._options.sync_every:
            self.finish(weights)

    def restart(self) -> None:
        self._updates[0] = 0
        self._moved.clear()

    @torch.no_grad()
    def finish(self, weights: Sequence[torch.Tensor]) -> None:
        """Combines the weights that any rank has moved."""
        self.before_update(weights)
        period = self._options.sync_every
        (periods, moved, unanchored), absent, _ = self._replica.vote(
            [period, -period],
            [id(weight) in self._moved for weight in weights],
            [id(weight) not in self._anchors for weight in weights],
        )
        if periods[0] != -periods[1]:
            raise HorovodInternalError(
                f"Some ranks have sync_every={periods[0]}, and others sync_every={-periods[1]}."
            )
        chosen = list(itertools.compress(zip(weights, unanchored), moved))
        self._replica.note_update(absent, weights)  # an absent rank may have moved any of them
        # An average divides by all ranks, also those that have joined.
        size = self._options.process_set.size()
        factor = size / (size - len(absent))
        self._take_means([weight for weight, is_whole in chosen if is_whole], factor)
        self._move_anchors([weight for weight, is_whole in chosen if not is_whole], factor)
        if absent:
            self._anchors.clear()
        self._note_versions(weights)
        self.restart()

    def _note_versions(self, weights: Sequence[torch.Tensor]) -> None:
        self._versions = {id(weight): compat.version_of(weight) for weight in weights}

    def _take_means(self, weights: List[torch.Tensor], factor: float) -> None:
        how = Reduction(self._key("mean"), reductions.Average, self._options.process_set)
        means = allreduce_all([weight.detach() for weight in weights], how, [])
        for weight, mean in zip(weights, means):
            weight.copy_(mean if factor == 1 else mean * factor)
            if self._has_anchors:
                self._anchors[id(weight)] = weight.detach().clone()
        if self._feedback:
            self._feedback.forget(weights)

    def _move_anchors(self, weights: List[torch.Tensor], factor: float) -> None:
        if not weights:
            return
        anchors = [self._anchors[id(weight)].to(weight) for weight in weights]
        changes = [weight - anchor for weight, anchor in zip(weights, anchors)]

        def average(tensors: Sequence[Any], what: str, wire: int = -1) -> List[Any]:
            how = Reduction.of(self._options, self._key(what), wire)
            return allreduce_all(tensors, how, [])

        if self._feedback:
            changes = self._feedback.reduce(changes, weights, average)
        else:
            sent, wire, restore = compression.prepare(self._options.compression, changes)
            changes = restore(average(sent, "changes", wire))
        for weight, anchor, change in zip(weights, anchors, changes):
            self._anchors[id(weight)] = anchor.add_(change, alpha=factor)
            weight.copy_(anchor)

    def _key(self, what: str) -> str:
        return self._replica.identity.key(what)


def _warn(updates: List[int], sync_every: int) -> None:
    local_steps.warn_if_unfinished(updates[0], sync_every)
