"""One membership of an elastic job: its ranks, and the gathers with which they start."""

import time
from typing import Any, Dict, List, Optional, Sequence, Tuple

from hvd_tf._elastic.worker import Phase, Worker


class Membership:
    def __init__(self, number: int, workers: Sequence[Worker]) -> None:
        """Rank 0 is the oldest worker that has the state. A host's ranks are consecutive."""
        by_host: Dict[str, List[Worker]] = {}
        for worker in sorted(workers, key=lambda worker: (not worker.has_state, worker.number)):
            by_host.setdefault(worker.host, []).append(worker)
        self.number = number
        self.workers = [worker for neighbours in by_host.values() for worker in neighbours]
        self.failure: Optional[str] = None
        self.has_lost_worker = self.is_update_announced = False
        self._gathers: Dict[Tuple[int, ...], Dict[int, Any]] = {}
        hosts = [host for host, each in enumerate(by_host.values()) for _ in each]
        for rank, worker in enumerate(self.workers):
            worker.rank, worker.phase = rank, Phase.RUNNING
            place = dict(membership=number, rank=rank, hosts=hosts, slot=worker.slot)
            worker.process.send(dict(place, kind="assign"))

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
