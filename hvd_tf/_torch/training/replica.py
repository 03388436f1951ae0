"""This rank's copy of what one optimizer trains, and which ranks have missed updates of it."""

import itertools
import threading
import weakref
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set

import torch

from hvd_tf._core import job
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch import compat
from hvd_tf._torch.training import parameters, vote
from hvd_tf._torch.training.identity import Identity
from hvd_tf._torch.training.replica_check import ReplicaCheck

_replicas: List["Replica"] = []  # the oldest first
_lock = threading.Lock()
_vote_numbers = itertools.count()


class Outcome(NamedTuple):
    results: List[List[int]]  # the maximum of each value that the caller gave
    absent: List[int]  # the ranks that have called join
    is_renumbered: bool


class Replica:
    """Keeps nothing alive, and outlives its optimizer, which a script may drop before ``join``."""

    def __init__(self, optimizer: Any, options: ReductionOptions, names: Dict[int, str]) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.scaler: Callable[[], Any] = lambda: None  # a weak reference
        self.rounds: Any = None  # with sync_every
        self.process_set = options.process_set
        self.check = ReplicaCheck(options, names)
        # Since the last join: the ranks that have missed votes, the ids of the parameters that
        # were updated after those, and the place of the last one among this rank's votes.
        self.behind: List[int] = []
        self.changed: Set[int] = set()
        self.last_vote = 0
        self._job = job.current()
        self._parameters: List[Callable[[], Any]] = []  # weak references
        self._follow_optimizer()
        first = next(iter(parameters.of(optimizer)), torch.empty(0))
        name = names.get(id(first), "parameter 0")
        self.identity = Identity(name, parameters.state_of(first), self.process_set)
        _prune()
        with _lock:
            _replicas.append(self)

    def _follow_optimizer(self) -> None:
        optimizer = self.optimizer()
        if optimizer is not None:
            self._parameters = [weakref.ref(p) for p in parameters.of(optimizer)]

    def parameters(self) -> List[torch.Tensor]:
        """None of them once one is gone."""
        self._follow_optimizer()
        found = [reference() for reference in self._parameters]
        return found if all(p is not None for p in found) else []

    @property
    def is_ahead(self) -> bool:
        return bool(self.behind) and job.current() is self._job

    def has_news(self) -> bool:
        """Whether it has updates that some rank lacks."""
        return bool(self.behind or (self.rounds and self.rounds.updates))

    @compat.eager
    def note_scaler(self, scaler: Any) -> None:
        self.scaler = weakref.ref(scaler)

    def follow_job(self) -> bool:
        """After another ``init``, what was agreed on with the old peers is void. True if so."""
        if not job.is_initialized() or job.current() is self._job:
            return False
        self._job = job.current()
        self.identity.forget()
        self.mark_caught_up()
        return True

    def mark_caught_up(self) -> None:
        self.behind, self.changed = [], set()

    def vote(self, *parts: Sequence[int]) -> Outcome:
        """Comes before each update. Besides the caller's values, it carries the ballots."""
        (ballot, check, *results), absent = vote.highest(
            [self.identity.ballot(), self.check.ballot(), *parts],
            self.identity.key("gradients"),
            self.process_set,
        )
        is_renumbered = self.identity.accept(ballot, self._on_any_rank)
        self.check.accept(check, all_are_present=not absent)
        return Outcome(results, absent, is_renumbered)

    def _on_any_rank(self, flag: bool) -> bool:
        ((highest,),), _ = vote.highest([[flag]], self.identity.key("order"), self.process_set)
        return bool(highest)

    def note_update(self, absent: List[int], updated: Iterable[torch.Tensor]) -> None:
        """These parameters are about to be updated without those ranks."""
        if absent:
            self.behind, self.last_vote = absent, next(_vote_numbers)
            self._follow_optimizer()
            self.changed.update(map(id, updated))
        elif self.behind:  # the peers only counted as joined, until a new elastic worker had synced
            self.mark_caught_up()


def _prune() -> None:
    """Drops the replicas whose parameters are gone, or have passed to another optimizer."""
    with _lock:
        _replicas[:] = [
            each
            for each in _replicas
            if each.optimizer() is not None
            or (each.parameters() and (each.has_news() or not successor(each, _replicas)))
        ]


def successor(replica: Replica, among: Sequence[Replica]) -> Optional[Replica]:
    """The newest replica that came later, and has the same parameters."""
    own = list(map(id, replica.parameters()))
    later = among[among.index(replica) + 1 :]
    return next((x for x in reversed(later) if list(map(id, x.parameters())) == own), None)


def existing() -> List[Replica]:
    with _lock:
        return [each for each in _replicas if each.parameters()]
