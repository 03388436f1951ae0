"""An optimizer's own check that the ranks hold the same parameters, and their repair.

The ranks' counts of updates may differ, as when one has built its optimizer again, or is new to an
elastic job. So a rank only asks for a check, in the vote before an update, and all follow the vote.
"""

import math
import warnings
from typing import Any, Dict, List, Sequence

import torch

from hvd_tf._core.training import replicas
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch.ops import broadcast
from hvd_tf._torch.training import checksums, parameters, state, vote
from hvd_tf._torch.training.identity import Identity

# An update by a sparse gradient takes far less time than reading the table. So after the first
# check, which reads everything, the checks take turns on parts with about this many elements.
_PART_OF_A_TABLE = 1 << 20


class ReplicaCheck:
    def __init__(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        # The options are not kept, since their groups would keep the parameters alive.
        self._is_on, self._is_sharded = options.check_replicas, options.sharded
        self._process_set, self._names = options.process_set, names
        self._updates = self._checks = 0
        self._turn = 0  # the fewest checks that any rank has made
        self._is_wanted = False  # by this rank, until a check has run
        self._is_agreed = False

    def ballot(self) -> List[int]:
        """This rank's part of an allreduce with op=Max. A negated value yields the minimum."""
        self._is_wanted |= replicas.is_due(self._updates + 1)
        return [self._is_wanted and self._is_on, -self._checks]

    def accept(self, result: Sequence[int], all_are_present: bool) -> None:
        """While a rank has joined, its weights are stale for good reason, so the check waits."""
        self._is_agreed, self._turn = bool(result[0]) and all_are_present, -result[1]
        self._is_wanted |= not all_are_present

    def after_update(self, optimizer: Any, identity: Identity) -> None:
        self._updates += 1
        if self._is_agreed:
            self._is_agreed = False
            with torch.no_grad():
                self._check(optimizer, identity.key("replicas"))

    def _check(self, optimizer: Any, name: str) -> None:
        weights = parameters.of(optimizer)
        differing = self._differing(weights, name)
        if not differing:
            return
        root = self._process_set.ranks[0]
        mine = [self._take_from(root, weights[i], name) for i in differing]
        (are_far,), _ = vote.highest([mine], name, self._process_set)
        # LBFGS keeps the state of all parameters with the first. Sharded state is not replicated.
        owners = [0] if isinstance(optimizer, torch.optim.LBFGS) else differing
        repaired = [] if self._is_sharded else [weights[i] for i in owners]
        state.send_state(optimizer, optimizer.param_groups, repaired, root, name, self._process_set)
        names = [
            self._names.get(id(weights[i]), f"parameter {i}")
            for i, is_far in zip(differing, are_far)
            if is_far
        ]
        if names and self._process_set.rank() == 0:
            listed = ", ".join(names[: replicas.SHOWN])
            warnings.warn(replicas.REPAIRED.format(len(names), root, listed), stacklevel=5)

    def _differing(self, weights: Sequence[torch.Tensor], name: str) -> List[int]:
        """Their places. A parameter that is frozen on any rank may be that rank's own."""
        is_skipped = [not _is_trained(p) for p in weights]
        taken = iter(checksums.of([self._part_of(p) for p in weights if _is_trained(p)]).tolist())
        sums = [0 if skipped else next(taken) for skipped in is_skipped]
        # The highest complement is that of the lowest checksum.
        columns, absent = vote.highest(
            [is_skipped, sums, [~x for x in sums]], name, self._process_set
        )
        if absent:
            return []
        self._is_wanted, self._checks = False, self._turn + 1
        return [i for i, (skip, high, low) in enumerate(zip(*columns)) if not skip and high != ~low]

    def _part_of(self, parameter: torch.Tensor) -> torch.Tensor:
        parts = math.ceil(parameter.numel() / _PART_OF_A_TABLE)
        if parts > 1 and self._turn and parameter.grad is not None and parameter.grad.is_sparse:
            return parameter[self._turn % parts :: parts]
        return parameter

    def _take_from(self, root: int, parameter: torch.Tensor, name: str) -> int:
        """Returns whether it differed from the root's by more than rounding explains."""
        (theirs,) = broadcast.start([parameter.detach()], root, name, self._process_set).result()
        largest = theirs.abs().nan_to_num_(0, 0).max().item()
        limit = replicas.rounding_limit(torch.finfo(parameter.dtype).eps) * largest
        is_close = torch.allclose(parameter, theirs, rtol=0, atol=limit, equal_nan=True)
        parameter.copy_(theirs)
        return not is_close


def _is_trained(parameter: torch.Tensor) -> bool:
    is_dense = not torch.nn.parameter.is_lazy(parameter) and parameter.layout == torch.strided
    return parameter.requires_grad and is_dense
