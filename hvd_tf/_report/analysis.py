"""Where each rank's time went, who kept the others waiting, and which tensors cost most."""

import collections
import statistics
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Tuple

import numpy as np

from hvd_tf._report.trace import Event

Interval = Tuple[float, float]
# A rank's longest delays come from starting up or saving, so this many are clipped to the next.
_OUTLIERS = 2


class Delay(NamedTuple):
    """A stretch in which one rank was the last to ask."""

    rank: int
    at: float
    seconds: float
    tensor: str


class Straggler(NamedTuple):
    rank: int
    typical: float
    count: int  # type: ignore[assignment]


class Tensor(NamedTuple):
    moving: float  # for one rank
    name: str
    calls: int
    bytes: float  # in one call


class Findings(NamedTuple):
    seconds: float
    collectives: int
    shares: Dict[int, Tuple[float, float]]  # by rank: waiting for peers, and moving bytes
    delays: List[Delay]
    straggler: Optional[Straggler]
    tensors: List[Tensor]  # the costliest first
    is_bound_by_link: bool


def analyse(events: List[Event]) -> Findings:
    seconds = max(e.finished for e in events) - min(e.called for e in events)
    collectives = _grouped(events, lambda e: (e.set, e.number)).values()
    waits: Dict[int, List[Interval]] = collections.defaultdict(list)
    for parts in collectives:
        last = max(part.called for part in parts)
        for part in parts:
            waits[part.rank].append((part.called, min(last, part.started)))
    shares = {}
    for rank, own in sorted(_grouped(events, lambda e: e.rank).items()):
        moves = [(e.started, e.finished) for e in own]
        moving = _covered(moves)
        shares[rank] = (_covered(waits[rank] + moves) - moving) / seconds, moving / seconds
    delays = _delays(collectives)
    straggler, tensors = _straggler(delays, seconds), _tensors(events)
    is_bound = _share_on_link(events) > 0.5
    return Findings(seconds, len(collectives), shares, delays, straggler, tensors, is_bound)


def _share_on_link(events: List[Event]) -> float:
    """Of the time, that in which collectives between hosts have every rank, but have not ended."""
    intervals = [
        (max(part.called for part in parts), max(part.finished for part in parts))
        for parts in _grouped(events, lambda e: (e.set, e.number)).values()
        if len({part.host for part in parts}) > 1
    ]
    # The first quarter of the calls is left out, since starting up would hide a slow link.
    intervals = sorted(intervals)[len(intervals) // 4 :]
    seconds = max((end for _, end in intervals), default=0) - min(intervals, default=(0, 0))[0]
    return _covered(intervals) / seconds if len(intervals) >= 8 and seconds > 0 else 0


def _grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> Dict[Any, List[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _covered(intervals: List[Interval]) -> float:
    total, reached = 0.0, -np.inf
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _delays(collectives: Iterable[List[Event]]) -> List[Delay]:
    """A step's gradients are all late together, so delays that overlap count once."""
    single = []
    for parts in collectives:
        *others, last = sorted(parts, key=lambda part: part.called)
        if others:
            usual = statistics.median(part.called for part in others)
            single.append(Delay(last.rank, usual, last.called - usual, last.tensor))
    merged = []
    for own in _grouped(sorted(single), lambda delay: delay.rank).values():
        stretches: List[List[Delay]] = []
        reached = -np.inf
        for delay in own:
            if delay.at > reached:
                stretches.append([])
            stretches[-1].append(delay)
            reached = max(reached, delay.at + delay.seconds)
        merged += [max(stretch, key=lambda delay: delay.seconds) for stretch in stretches]
    return merged


def _straggler(delays: List[Delay], seconds: float) -> Optional[Straggler]:
    candidates = []
    for rank, own in _grouped(delays, lambda delay: delay.rank).items():
        lengths = np.sort([delay.seconds for delay in own])
        lengths = lengths.clip(max=lengths[max(0, len(lengths) - 1 - _OUTLIERS)])
        # The length at which half of the waiting is reached.
        typical = lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)]
        count = int((lengths > typical / 2).sum())
        candidates.append((lengths.sum(), Straggler(rank, float(typical), count)))
    totals = sorted([0, 0, *(total for total, _ in candidates)])
    stands_out = totals[-1] > max(0.05 * seconds, 2 * totals[-2])
    return max(candidates)[1] if stands_out else None


def _tensors(events: List[Event]) -> List[Tensor]:
    """Tensors that move together share their batch's time by their bytes."""
    costs: Dict[str, float] = collections.defaultdict(float)
    for batch in _grouped(events, lambda e: (e.rank, e.set, e.started)).values():
        seconds = max(e.finished for e in batch) - batch[0].started
        total = sum(e.bytes + 1 for e in batch)
        for event in batch:
            costs[event.tensor] += seconds * (event.bytes + 1) / total
    tensors = []
    for name, own in _grouped(events, lambda e: e.tensor).items():
        ranks, calls = len({e.rank for e in own}), len({(e.set, e.number) for e in own})
        tensors.append(
            Tensor(costs[name] / ranks, name, calls, sum(e.bytes for e in own) / len(own))
        )
    return sorted(tensors, reverse=True)
