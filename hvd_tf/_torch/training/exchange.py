"""Reduces an optimizer's gradients while the backward pass is still making the others.

A hook cannot know that a gradient is final: the script may drop it, or backward may add to it.
So the hook starts an *early* allreduce into a separate buffer, and ``grad`` stays this rank's own
until ``finish``. There the ranks vote. For each group of parameters, one of these holds:

    no rank started early      those that have a gradient on any rank are reduced now
    some did, none is stale    the other ranks join that allreduce, and its result is used
    one is stale               they join it with zeros, all discard it, and all reduce again

A group has at most one early allreduce between two votes, so they always pair up.

Without ``groups``, each parameter is a group. Where many are small, their gradients wait for the
vote and then share requests. Only the vote says which do, since ranks may freeze different ones.

With ``sharded=True``, a step that needs no whole gradients reduces only this rank's shares, and
``grad`` stays this rank's own. Early reductions are of the kind that the last vote asked for.
"""

import collections
import contextlib
import warnings
import weakref
from typing import Any, Counter, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch

from hvd_tf._core import reductions
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.training import combinations, grouping
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch import compat, compression
from hvd_tf._torch.ops import allreduce, memory, shares
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training import flattening, layouts, parameters
from hvd_tf._torch.training.low_rank_gradients import LowRankGradients
from hvd_tf._torch.training.replica import Replica

Parameters = Sequence[torch.Tensor]
ParamGroups = Sequence[Dict[str, Any]]

# What a rank says of a parameter's early allreduce. The highest wins.
_NOT_STARTED, _CURRENT, _STALE = range(3)


class _Early(NamedTuple):
    operation: Operation
    group: Parameters
    watches: List[parameters.GradientWatch]
    accumulations: List[int]


class _Verdict(NamedTuple):
    """What a vote found over all ranks. The dicts go by the id of a parameter."""

    layout_of: Dict[int, int]
    state_of: Dict[int, int]  # of the parameter's early allreduce
    shares_suffice: bool
    is_repeated: bool  # every rank has reduced these gradients before
    absent: List[int]  # the ranks that have joined


class GradientExchange:
    def __init__(
        self,
        options: ReductionOptions,
        names: Dict[int, str],
        param_groups: ParamGroups,
        replica: Replica,
    ) -> None:
        self.options = options
        self._given_names = names
        self._replica, self.identity = replica, replica.identity
        self._parameters: List[torch.Tensor] = []
        self._trainable: List[Tuple[int, bool, bool]] = []  # as of the last regrouping
        # These go by the id of a parameter.
        self._names: Dict[int, str] = {}
        self._states: Dict[int, parameters.ParameterState] = {}
        self._group_of: Dict[int, Parameters] = {}
        self._counts: Counter[int] = collections.Counter()  # of accumulations since the last vote
        self._last_counts: Dict[int, int] = {}
        self._new: Set[int] = set()  # accumulated since the last vote or zero_grad
        self._early: Dict[int, _Early] = {}  # by the first of the group
        self._shares: Dict[int, torch.Tensor] = {}  # of the last vote's gradients
        self._reduces_shares = self._may_coalesce = False
        self._low_rank = options.low_rank and LowRankGradients(options.low_rank, replica)
        self._catch_up(param_groups)
        self._regroup()
        _exchanges.add(self)
        weakref.finalize(self, _orphans.append, self._early)

    @property
    def has_new_gradients(self) -> bool:
        return bool(self._new)

    @property
    def _sums(self) -> bool:
        return self.options.op == reductions.Sum

    def _follow_job(self) -> None:
        if self._replica.follow_job():
            self._trainable = []
            self.abandon()
            if self._low_rank:  # the errors are of steps that an elastic job has undone
                self._low_rank.forget_errors()

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._names[id(parameter)]

    def take_shares(self) -> Dict[int, torch.Tensor]:
        """By a parameter's id. For those that are missing, ``grad`` is the reduced gradient."""
        taken, self._shares = self._shares, {}
        return taken

    def _catch_up(self, param_groups: ParamGroups) -> None:
        """Follows ``add_param_group``."""
        current = [p for group in param_groups for p in group["params"]]
        if list(map(id, current)) != list(map(id, self._parameters)):
            self._parameters = current
            self._states = {id(p): parameters.state_of(p) for p in current}
            self._names = {
                id(p): self._given_names.get(id(p), f"parameter {i}") for i, p in enumerate(current)
            }

    def _regroup(self) -> None:
        """Follows freezing and unfreezing. No early allreduce may be in flight."""
        trainable = [p for p in self._parameters if p.requires_grad]
        form = [(id(p), p.is_cuda, self._is_split(p)) for p in trainable]
        if form == self._trainable:
            return
        self._trainable, self._group_of = form, {}
        for indices in grouping.cut(list(range(len(trainable))), trainable, self.options.groups):
            for group in self._by_request([trainable[i] for i in indices]):
                self._group_of.update((id(p), group) for p in group)
        # One of them still starts early, so that a change before synchronize is warned of.
        for parameter in [p for group in self._small_groups(trainable) for p in group][1:]:
            self._group_of.pop(id(parameter), None)
        for parameter in trainable:
            self._states[id(parameter)].listen(parameter, self._on_gradient)
            if self._sums:
                self._states[id(parameter)].expect_sums(parameter)

    def _small_groups(self, candidates: Parameters) -> List[Parameters]:
        if self.options.groups is not None:
            return []
        return grouping.of_small([p for p in candidates if p.numel() <= grouping.SMALL_ELEMENTS])

    def _is_split(self, parameter: torch.Tensor) -> bool:
        return self.options.sharded and flattening.is_split(parameter)

    def _by_request(self, group: Parameters) -> List[Parameters]:
        """Cuts a group into parts that one request can reduce."""
        parts = [[p for p in group if self._is_split(p) == split] for split in (False, True)]
        return [each for part in parts for each in memory.by_device(part)]

    def _gives_shares(self, group: Parameters) -> bool:
        return self._reduces_shares and self._is_split(group[0])

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._follow_job()
        self._counts[id(parameter)] += 1
        self._new.add(id(parameter))
        group = self._group_of.get(id(parameter))
        if (
            group
            and not self._low_rank
            and self.identity.is_agreed
            and id(group[0]) not in self._early
            and all(map(self._seems_final, group))
            and all(map(parameters.GradientWatch.is_possible, group))
        ):
            operation = self._start(group, [p.grad for p in group], in_place=False)
            watches = list(map(parameters.GradientWatch, group))
            counts = [self._states[id(p)].accumulations for p in group]
            self._early[id(group[0])] = _Early(operation, group, watches, counts)

    def _seems_final(self, parameter: torch.Tensor) -> bool:
        """Expects as many accumulations as in the last step. A wrong guess costs only time."""
        expected = max(self.options.passes, self._last_counts.get(id(parameter), 0))
        grad = parameter.grad
        is_dense = grad is not None and (self.options.sparse_as_dense or not grad.is_sparse)
        return is_dense and self._counts[id(parameter)] >= expected

    def _start(self, group: Parameters, grads: Sequence[Any], in_place: bool) -> Operation:
        dense = [grad.to_dense() if in_place else grad.detach().to_dense() for grad in grads]
        sent, wire, restore = compression.prepare(
            compression.Compression.none if self._low_rank else self.options.compression, dense
        )
        how = Reduction.of(self.options, self._key(group[0]), wire)
        labels = [self._names[id(p)] for p in group[1:]]
        if self._gives_shares(group):
            return shares.start_reduce(
                list(map(flattening.flatten, sent, group)), how, labels=labels
            )
        return allreduce.start(sent, how, in_place=in_place, labels=labels).then(restore)

    def _key(self, parameter: torch.Tensor) -> str:
        return f"gradient of {self._names[id(parameter)]}{self.identity.suffix}"

    def drop(self) -> None:
        """For ``zero_grad``. An early allreduce that every rank has started stays for the vote."""
        self._new.clear()
        for key, early in list(self._early.items()):
            if early.operation.cancel():
                del self._early[key]

    def abandon(self) -> None:
        """Ends and forgets the early allreduces. The vote must have every rank do the same."""
        _cancel(self._early)
        _cancel_orphans()

    @compat.eager
    def finish(
        self,
        param_groups: ParamGroups,
        only_new: bool = False,
        needs_whole: bool = True,
        may_coalesce: bool = False,
        is_repeated: bool = False,
    ) -> None:
        """Makes every ``grad`` the reduced one. What no rank has a gradient for stays ``None``.

        If no rank ``needs_whole`` gradients, some may be left for ``take_shares`` instead.
        ``may_coalesce`` says that nothing reads a sparse gradient's repeated rows one by one.
        ``is_repeated`` says that the gradients have been reduced already, and perhaps unscaled.
        """
        self._follow_job()
        self._catch_up(param_groups)
        self._shares = {}
        self._may_coalesce = may_coalesce or not needs_whole
        try:
            if self._parameters:
                with torch.no_grad():
                    verdict = self._vote(only_new, needs_whole, is_repeated)
                    if self._low_rank and not verdict.is_repeated:
                        self._reduce_with(self._low_rank, verdict.layout_of)
                    else:
                        self._reduce(verdict)
                self._replica.note_update(
                    verdict.absent, (p for p in self._parameters if p.grad is not None)
                )
        finally:
            self.abandon()
            self._last_counts.update(self._counts)
            self._counts.clear()
            self._new.clear()
        self._regroup()

    def mark_stepped(self) -> None:
        """Clipping has changed a sum alike on all ranks, so it is still one that they share."""
        if self._sums:
            self._mark_reduced([p for p in self._parameters if p.grad is not None])

    @compat.eager
    def keep_edited_sums(self) -> None:
        """Before a second reduction, since what the script made of a sum is a sum still."""
        for parameter in self._parameters if self._sums else ():
            state = self._states[id(parameter)]
            if parameter.grad is None or not state.was_reduced:
                continue
            if state.was_replaced(parameter):
                raise RuntimeError(
                    f"The gradient of {self.name_of(parameter)!r} was replaced after "
                    "synchronize(), so with op=Sum it is unknown whether it is still to be summed. "
                    "Step inside skip_synchronize(), after another synchronize() if it is."
                )
            self._mark_reduced([parameter])

    def _mark_reduced(self, group: Parameters) -> None:
        for parameter in group:
            self._states[id(parameter)].mark_reduced(
                parameter, self.options.process_set.ranks, self._sums
            )

    def _vote(self, only_new: bool, needs_whole: bool, is_repeated: bool) -> _Verdict:
        ids = list(map(id, self._parameters))
        my_states: Dict[int, int] = {}
        for early in self._early.values():
            my_states.update(dict.fromkeys(map(id, early.group), self._state_of(early)))
        ((whole, fresh), agreed_layouts, states), absent, is_renumbered = self._replica.vote(
            [needs_whole, not is_repeated],
            [self._layout_to_send(p, only_new) for p in self._parameters],
            [my_states.get(key, _NOT_STARTED) for key in ids],
        )
        needs_whole = bool(whole)
        if absent:
            details = dict(error=HorovodInternalError, rank=absent[0])
            self.options.check(combinations.TORCH, combinations.JOIN, **details)
        if is_renumbered:
            self._reduces_shares = not needs_whole
            self.abandon()
            self._regroup()
            states = [_NOT_STARTED] * len(ids)
        # A rank that has joined cannot say that its part is stale.
        elif absent or (needs_whole and self._reduces_shares):
            states = [state and _STALE for state in states]
        layout_of, state_of = dict(zip(ids, agreed_layouts)), dict(zip(ids, states))
        return _Verdict(layout_of, state_of, not needs_whole, not fresh, absent)

    def _layout_to_send(self, parameter: torch.Tensor, only_new: bool) -> int:
        if id(parameter) not in self._new and (
            only_new
            or (
                not parameter.requires_grad
                and self._states[id(parameter)].is_reduced_over(
                    parameter, self.options.process_set.ranks
                )
            )
        ):
            return layouts.MISSING
        return layouts.of(parameter.grad)

    def _state_of(self, early: _Early) -> int:
        for parameter, watch, count in zip(early.group, early.watches, early.accumulations):
            if self._states[id(parameter)].accumulations != count:
                return _STALE
            if not watch.is_current(parameter):
                is_local = not self._states[id(parameter)].was_reduced
                is_dropped = parameter.grad is None or not parameter.grad.to_dense().any()
                if is_local and not is_dropped:
                    warnings.warn(
                        "A gradient was changed between backward() and step(), or handed to NumPy, "
                        "while it was still this rank's own. To clip or log the reduced one, call "
                        "optimizer.synchronize() first.",
                        stacklevel=1,
                    )
                return _STALE
        return _CURRENT

    def _reduce(self, verdict: _Verdict) -> None:
        layout_of, state_of = verdict.layout_of, verdict.state_of
        groups = {id(g[0]): g for g in (self._group_of.get(id(p), [p]) for p in self._parameters)}
        stale = [group for key, group in groups.items() if state_of.get(key) == _STALE]
        discarded = [
            self._early[id(group[0])].operation
            if id(group[0]) in self._early
            else self._start(group, list(map(torch.zeros_like, group)), in_place=True)
            for group in stale
        ]
        for operation in discarded:
            operation.wait()
        self._reduces_shares &= verdict.shares_suffice
        late = [
            g[0] for key, g in groups.items() if layout_of.get(key) and state_of[key] != _CURRENT
        ]
        for group in self._small_groups(late):
            for parameter in group:
                del groups[id(parameter)]
            groups[id(group[0])] = group
        pending: List[Tuple[Parameters, Operation]] = []
        watch_of: Dict[int, parameters.GradientWatch] = {}
        with contextlib.ExitStack() as cleanup:  # after a failure too, nothing stays in flight
            for key, group in groups.items():
                if state_of.get(key) == _CURRENT and key in self._early:
                    pending.append((group, self._early[key].operation))
                    watch_of.update(zip(map(id, group), self._early[key].watches))
                    continue
                used = [p for p in group if layout_of.get(id(p))]
                for members, operation in self._start_late(used, layout_of):
                    pending.append((members, operation))
                    cleanup.callback(operation.wait)
            for group, operation in pending:
                if self._gives_shares(group) and self._travels_dense(layout_of[id(group[0])]):
                    self._keep_shares(group, operation.result())
                    continue
                for parameter, reduced in zip(group, operation.result()):
                    reduced = self._restore_layout(parameter, reduced, layout_of[id(parameter)])
                    self._store(parameter, reduced, watch_of.get(id(parameter)))
                self._mark_reduced(group)
        self._reduces_shares = verdict.shares_suffice

    def _reduce_with(self, low_rank: LowRankGradients, layout_of: Dict[int, int]) -> None:
        used = [p for p in self._parameters if layout_of[id(p)]]
        sparse, dense = self._start_sparse(used, layout_of)
        reduced = {id(p): operation.result()[0] for (p,), operation in sparse}
        results = low_rank.reduce(dense, list(reduced.values()), self.options)
        reduced.update(zip(map(id, dense), results))
        for p in used:
            self._store(p, self._restore_layout(p, reduced[id(p)], layout_of[id(p)]), None)
        self._mark_reduced(used)

    def _restore_layout(self, parameter: Any, reduced: torch.Tensor, layout: int) -> torch.Tensor:
        """A used row stays in a sparse gradient even if it is zero, since SparseAdam steps it."""
        if layouts.of(reduced) == layout:
            return reduced
        is_used = parameter.new_zeros(parameter.shape[: layout - 1], dtype=torch.uint8)
        is_used[tuple(layouts.convert(parameter.grad, layout)._indices())] = 1
        how = Reduction(f"rows of {self._key(parameter)}", reductions.Max, self.options.process_set)
        indices = allreduce.start([is_used], how).result()[0].nonzero().t()
        values = reduced[tuple(indices)]
        return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)

    def _travels_dense(self, layout: int) -> bool:
        return layout == layouts.DENSE or self.options.sparse_as_dense

    def _start_late(
        self, group: Parameters, layout_of: Dict[int, int]
    ) -> List[Tuple[Parameters, Operation]]:
        started, dense = self._start_sparse(group, layout_of)
        for members in self._by_request(dense):
            started.append((members, self._start(members, [p.grad for p in members], True)))
        return started

    def _start_sparse(
        self, group: Parameters, layout_of: Dict[int, int]
    ) -> Tuple[List[Tuple[Parameters, Operation]], List[Any]]:
        """Gives each parameter a gradient to send. Also returns those that travel dense."""
        started: List[Tuple[Parameters, Operation]] = []
        dense = []
        parameter: Any
        for parameter in group:
            layout = layout_of[id(parameter)]
            if parameter.grad is None:
                parameter.grad = layouts.zeros(parameter, layout)
            state = self._states[id(parameter)]
            # Rows that every rank holds would multiply by the number of ranks in each reduction.
            coalesces = self._may_coalesce or state.includes_reduced(parameter)
            state.divide_sum(parameter, self.options.process_set.ranks)
            if self._travels_dense(layout):
                dense.append(parameter)
                continue
            name = self.name_of(parameter)
            self.options.check(combinations.TORCH, combinations.SPARSE, variable=name)
            how = Reduction(self._key(parameter), self.options.op, self.options.process_set)
            grad = layouts.convert(parameter.grad, layout)
            operation = allreduce.start_sparse(grad.coalesce() if coalesces else grad, how)
            started.append(([parameter], operation.then(lambda grad: [grad])))
        return started, dense

    def _keep_shares(self, group: Sequence[Any], reduced: Sequence[torch.Tensor]) -> None:
        for parameter, share in zip(group, reduced):
            self._shares[id(parameter)] = share
            if share.is_cpu:
                self._states[id(parameter)].held = parameter.grad.detach(), share

    def _store(
        self, parameter: Any, reduced: torch.Tensor, watch: Optional[parameters.GradientWatch]
    ) -> None:
        grad, state = parameter.grad, self._states[id(parameter)]
        if grad.is_sparse or reduced.is_sparse:
            parameter.grad = reduced
            return
        may_move = watch and watch.may_move(parameter)
        if grad.is_cpu:
            state.held = grad.detach(), reduced
        if may_move and (grad.dtype, grad.stride()) == (reduced.dtype, reduced.stride()):
            grad.set_(reduced)  # saves a copy
        elif reduced is not grad:
            grad.copy_(reduced)


def _cancel(early: Dict[int, _Early]) -> None:
    while early:
        early.popitem()[1].operation.cancel()


def _cancel_orphans() -> None:
    with contextlib.suppress(IndexError):  # another thread may take the last one
        while _orphans:
            _cancel(_orphans.pop())


def abandon_all() -> None:
    """A rank that joins takes no part in the votes, which would end its early allreduces."""
    for exchange in list(_exchanges):
        exchange.abandon()
    _cancel_orphans()


_exchanges: "weakref.WeakSet[GradientExchange]" = weakref.WeakSet()
# Left by optimizers that are gone. A finalizer must not wait: it may run on the engine's thread.
_orphans: List[Dict[int, _Early]] = []
