"""One membership of an elastic job: its ranks, and the gathers with which they start."""

import time
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from hvd_tf._elastic.worker import Phase, Worker


def arrange(workers: Sequence[Worker], stays: Callable[[Worker], bool]) -> Tuple[List[Worker], str]:
    """The workers by rank, and the stage of their membership. A host's ranks are consecutive.

    A script chooses its writer once, with ``if hvd.rank() == 0``. So rank 0 belongs to the worker
    that saw it then, and passes to a new worker in three memberships:

        set up   the new worker is rank 0, and runs the script up to ``hvd.elastic.run``
        sync     the oldest worker that has the state is rank 0, since states sync from there
        train    the new worker is rank 0 again

    Until such a worker comes, the oldest one that has the state trains as rank 0.
    """
    ordered = sorted(workers, key=lambda worker: (not worker.has_state, worker.number))
    first, stage = ordered[0], "train"
    writers = [x for x in ordered if stays(x) and x.first_rank == 0]
    writers += [x for x in ordered if stays(x) and x.first_rank is None]
    if first.has_state and writers:
        if writers[0].has_state:
            first = writers[0]
        elif writers[0].first_rank is None:
            first, stage = writers[0], "set up"
        else:
            stage = "sync"
    by_host: Dict[str, List[Worker]] = {}
    for worker in sorted(ordered, key=lambda worker: worker is not first):
        by_host.setdefault(worker.host, []).append(worker)
    return [worker for neighbours in by_host.values() for worker in neighbours], stage


class Membership:
    def __init__(
        self,
        number: int,
        workers: Sequence[Worker],
        stage: str,
        is_elastic: bool,
        offers: Sequence[Any] = (),
    ) -> None:
        """``workers`` are in the order of their ranks. Each is told its place."""
        self.number, self.workers, self.stage = number, list(workers), stage
        self.failure: Optional[str] = None
        self.has_lost_worker = self.is_update_announced = False
        self._gathers: Dict[Tuple[int, ...], Dict[int, Any]] = {}
        numbers: Dict[str, int] = {}
        hosts = [numbers.setdefault(worker.host, len(numbers)) for worker in workers]
        is_under_way = any(worker.first_rank is not None for worker in workers)
        facts = dict(membership=number, hosts=hosts, stage=stage, is_elastic=is_elastic)
        facts.update(offers=offers, is_under_way=is_elastic and is_under_way)
        for rank, worker in enumerate(workers):
            worker.rank, worker.phase = rank, Phase.RUNNING
            worker.process.send(dict(facts, kind="assign", rank=rank, slot=worker.slot))

    def announce_update(self) -> None:
        """The ranks will stop at their next commit."""
        if not self.is_update_announced:
            self.is_update_announced = True
            for worker in self.workers:
                worker.process.send({"kind": "update"})

    def fail(self, reason: str) -> None:
        """Ends every rank's collectives, and its wait in a gather."""
        if self.failure:
            return
        self.failure = reason
        for worker in self.workers:
            worker.process.send({"kind": "fail", "reason": reason})
        while self._gathers:
            for rank in self._gathers.popitem()[1]:
                self._refuse(rank)

    def gather(self, rank: int, ranks: Sequence[int], value: Any) -> None:
        if self.failure:
            return self._refuse(rank)
        values = self._gathers.setdefault(tuple(ranks), {})
        values[rank] = value
        if len(values) == len(ranks):
            del self._gathers[tuple(ranks)]
            reply = dict(values=[values[each] for each in ranks], clock=time.monotonic_ns())
            for each in ranks:
                self.workers[each].process.send(dict(reply, kind="gathered"))

    def _refuse(self, rank: int) -> None:
        self.workers[rank].process.send({"kind": "refuse", "reason": self.failure})
