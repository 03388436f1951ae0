"""Which slots an elastic job should fill."""

import collections
from typing import Counter, Dict, Iterable, List, Tuple

from hvd_tf._elastic.policy import Policy
from hvd_tf._elastic.worker import Worker

Slot = Tuple[str, int]

_MOST_PER_HOST = 256  # the engine's limit


class Slots:
    def __init__(self, policy: Policy) -> None:
        self.hosts: Dict[str, int] = {}
        self._policy = policy
        self._failures: Counter[Slot] = collections.Counter()
        self._barred_until: Dict[Slot, float] = {}

    def holds(self, worker: Worker) -> bool:
        """False once discovery has taken the worker's slot away."""
        return worker.slot < self.hosts.get(worker.host, 0)

    def note_failure(self, worker: Worker, now: float) -> None:
        slot = worker.host, worker.slot
        if worker.has_trained and not self._policy.cooldown_range:
            self._failures[slot] = 0
        self._failures[slot] += 1
        cooldown = self._policy.cooldown(self._failures[slot], worker.has_trained)
        self._barred_until[slot] = now + cooldown

    def free(self, workers: Iterable[Worker], now: float) -> List[Slot]:
        """In the order of the hosts, and no more than the job may still grow by."""
        taken = {(worker.host, worker.slot) for worker in workers if self.holds(worker)}
        found: List[Slot] = []
        for slot in (
            (host, i)
            for host, count in self.hosts.items()
            for i in range(min(count, _MOST_PER_HOST))
        ):
            if len(taken) + len(found) >= self._policy.max_size:
                break
            if slot not in taken and self._barred_until.get(slot, now) <= now:
                found.append(slot)
        return found
