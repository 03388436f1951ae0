"""An optimizer's own check that the ranks hold the same parameters, and their repair.

The ranks' counts of updates may differ, as when one has built its optimizer again, or is new to an
elastic job. So a rank only asks for a check, in the vote before an update, and all follow the vote.
"""

import warnings
from typing import Any, Callable, Dict, List, Sequence

import torch

from hvd_tf._core import reductions
from hvd_tf._core.training import replicas
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch.ops import allreduce, broadcast
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training import checksums, state


class ReplicaCheck:
    def __init__(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        self._options, self._names = options, names
        self._process_set = options.process_set
        self._updates = 0
        self._is_wanted = False  # by this rank, until a check has run
        self._is_agreed = False

    def ballot(self) -> List[int]:
        """This rank's part of an allreduce with op=Max."""
        self._is_wanted |= self._options.check_replicas and replicas.is_due(self._updates + 1)
        return [self._is_wanted]

    def accept(self, result: Sequence[int], all_are_present: bool) -> None:
        """While a rank has joined, its weights are stale for good reason, so the check waits."""
        self._is_agreed = bool(result[0]) and all_are_present

    def vote_alone(self) -> None:
        """For an optimizer that has no vote on gradients to carry the ballot."""
        if self._options.check_replicas:
            *result, present = self._highest(self.ballot(), "vote on the replicas")
            self.accept(result, bool(present))

    def after_update(self, optimizer: Any, key: Callable[[str], str]) -> None:
        self._updates += 1
        if self._is_agreed:
            self._is_agreed = False
            with torch.no_grad():
                self._check(optimizer, key("replicas"))

    def _highest(self, values: List[int], name: str) -> List[int]:
        """The maximum of each value over the ranks, and then whether no rank has joined."""
        size, rank = self._process_set.size(), self._process_set.rank()
        present = [each == rank for each in range(size)]
        mine = torch.tensor(values + present, dtype=torch.int64, device="cpu")
        how = Reduction(name, reductions.Max, self._process_set)
        highest = allreduce.start([mine], how, inline_progress=True).result()[0].tolist()
        return [*highest[:-size], all(highest[-size:])]

    def _check(self, optimizer: Any, name: str) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        differing = self._differing(parameters, name)
        if not differing:
            return
        root = self._process_set.ranks[0]
        is_far = [self._take_from(root, parameters[i], name) for i in differing]
        if not self._options.sharded:  # whose state is cut into shares, not replicated
            # LBFGS keeps the state of all parameters with the first.
            owners = [0] if isinstance(optimizer, torch.optim.LBFGS) else differing
            repaired = [parameters[i] for i in owners]
            state.send_state(optimizer, [], repaired, root, name, self._process_set)
        names = [
            self._names.get(id(parameters[i]), f"parameter {i}")
            for i, far in zip(differing, self._highest(is_far, name))
            if far
        ]
        if names and self._process_set.rank() == 0:
            listed = ", ".join(names[: replicas.SHOWN])
            warnings.warn(replicas.REPAIRED.format(len(names), root, listed), stacklevel=4)

    def _differing(self, parameters: Sequence[torch.Tensor], name: str) -> List[int]:
        """Their places. A parameter that is frozen on any rank may be that rank's own."""
        is_skipped = [not _is_trained(p) for p in parameters]
        taken = iter(checksums.of(list(filter(_is_trained, parameters))).tolist())
        sums = [0 if skipped else next(taken) for skipped in is_skipped]
        # The highest complement is that of the lowest checksum.
        *highest, all_are_present = self._highest([*is_skipped, *sums, *(~x for x in sums)], name)
        if not all_are_present:
            return []
        self._is_wanted, n = False, len(parameters)
        return [i for i in range(n) if not highest[i] and highest[n + i] != ~highest[2 * n + i]]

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
