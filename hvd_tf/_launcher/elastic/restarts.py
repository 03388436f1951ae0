"""The driver for ``--max-restarts``: after a loss, it starts every rank again.

An attempt is one start of all ranks. Beyond the elastic driver's messages, a worker says:

    stopped  it has handed over what it has, and waits to be killed
    trains   its state is newer than the one that its attempt was given

A worker that waits at its exit is answered ``refuse`` when a peer is lost, and then stops too.
"""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set

from hvd_tf._core.bootstrap.driver_link import Message
from hvd_tf._elastic.driver import Driver
from hvd_tf._elastic.membership import Membership
from hvd_tf._elastic.slots import Slot
from hvd_tf._elastic.worker import Phase, Worker, describe_exit

_RETRY_SECONDS = 2  # for a host that cannot be reached, if there is no spare slot
_AT_EXIT = (Phase.LEAVING, Phase.RELEASED)
_AFRESH = "all ranks start again from the script's first line, since {}."


class _Offer(NamedTuple):
    worker: Worker  # whose supervisor keeps the file
    facts: Message


class _Attempt:
    def __init__(self) -> None:
        self.loss: Optional[str] = None  # the first worker that died
        self.error: Optional[str] = None  # the first that a survivor reported
        self.refusal: Optional[str] = None  # the script did not come back to the right step
        self.obstacle: Optional[str] = None
        self.offers: List[_Offer] = []
        self.deadline = float("inf")  # for the survivors to stop
        self.has_finisher = self.is_unreachable = False

    @property
    def cause(self) -> Optional[str]:
        return self.loss or self.refusal or self.error


class RestartDriver(Driver):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._attempt: Optional[_Attempt] = None
        self._places: Dict[int, Slot] = {}  # by rank
        self._lost_hosts: Set[str] = set()
        self._silent: Set[Worker] = set()
        self._kept: List[_Offer] = []  # the best first
        self._start_at = 0.0

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        try:
            super().run(on_tick)
        finally:
            self._keep(self._attempt.offers if self._attempt else [])
            self._keep([])

    def _keep(self, offers: List[_Offer]) -> None:
        for offer in self._kept:
            if offer not in offers:
                offer.worker.process.release()
        self._kept = sorted(offers, key=lambda x: (-x.facts["steps"], x.worker.number))

    def _handle(self, worker: Worker, message: Message) -> None:
        kind, attempt = message["kind"], self._attempt
        if kind == "trains":
            self._keep([])
        elif kind == "stopped" and attempt:
            self._on_stopped(worker, message, attempt)
        elif kind == "ready" and message["error"] and attempt:
            self._end(attempt, error=f"{worker} could not start: {message['error']}")
            self.drop(worker)
        else:
            super()._handle(worker, message)

    def _on_stopped(self, worker: Worker, message: Message, attempt: _Attempt) -> None:
        if worker.phase == Phase.DROPPED:
            return
        attempt.refusal = attempt.refusal or message["refusal"]
        attempt.obstacle = attempt.obstacle or message["obstacle"]
        self._end(attempt, error=f"{worker} has failed: {message['error']}")
        attempt.deadline = min(attempt.deadline, self._now + self._policy.silence)
        if message.get("offer"):
            attempt.offers.append(_Offer(worker, message["offer"]))
            worker.process.keep()
        worker.phase = Phase.STOPPED
        worker.process.signal("SIGKILL")

    def _end(self, attempt: _Attempt, loss: Any = None, error: Any = None) -> None:
        attempt.loss, attempt.error = attempt.loss or loss, attempt.error or error
        attempt.deadline = min(attempt.deadline, self._now + self._policy.timeout)
        if self._membership:
            self._membership.fail(loss or error)

    def _on_exit(self, worker: Worker, status: Optional[int]) -> None:
        assert self._attempt
        self.workers.remove(worker)
        if status is None and (worker.phase != Phase.DROPPED or worker in self._silent):
            self._lost_hosts.add(worker.host)
        self._silent.discard(worker)
        if worker.phase in (Phase.DROPPED, Phase.STOPPED):
            return
        if status == 0:
            self._attempt.has_finisher = True
            if worker.phase == Phase.RUNNING and self._membership:
                self._membership.fail(f"{worker} has finished.")
        elif worker.phase == Phase.RELEASED and status is not None and 0 < status < 128:
            self._failure = self._failure or f"{worker} {describe_exit(status)}."
        else:
            if not self._attempt.cause:
                self._attempt.is_unreachable = status is None and worker.phase == Phase.STARTING
            self._lose(worker, describe_exit(status))

    def _lose(self, worker: Worker, how: str, is_error: bool = False) -> None:
        assert self._attempt
        self._announce(f"{worker} {how}.")
        if worker in self.workers:
            self._silent.add(worker)
        if worker.phase not in (*_AT_EXIT, Phase.STOPPED):  # or its script has run to its end
            self._end(self._attempt, loss=f"{worker} {how}.")

    def _advance(self) -> None:
        self._drop_silent_workers()
        attempt = self._attempt
        if attempt is None:
            if not self.is_finishing and self._now >= self._start_at:
                self._start_attempt()
        elif attempt.cause:
            self._wind_up(attempt)
        elif not self.workers:
            self.is_finishing = True
        elif all(worker.phase in _AT_EXIT for worker in self.workers):
            self._release()
        elif all(worker.phase in (Phase.READY, *_AT_EXIT) for worker in self.workers):
            if attempt.has_finisher or any(worker.phase != Phase.READY for worker in self.workers):
                raise RuntimeError("A worker has finished while others wait in hvd.init().")
            self._connect()

    def _start_attempt(self) -> None:
        size, found = self._policy.start_size, self._place()
        if found < size:
            return self._wait_for(size, found)
        self._attempt, self._membership = _Attempt(), None
        for rank, (host, slot) in sorted(self._places.items()):
            worker = Worker(rank, host, slot, True, self._now, self._emit, rank=rank)
            worker.process = self._start(worker)
            self.workers.append(worker)

    def _place(self) -> int:
        """Moves the ranks whose hosts are gone. Returns how many have a slot."""
        listed = self._slots.free([], self._now)
        self._places = {rank: slot for rank, slot in self._places.items() if slot in listed}
        spare = [slot for slot in listed if slot not in self._places.values()]
        spare.sort(key=lambda slot: slot[0] in self._lost_hosts)
        for rank in range(self._policy.start_size):
            old = self._places.get(rank)
            has_better = bool(spare) and spare[0][0] not in self._lost_hosts
            if (spare and not old) or (old and old[0] in self._lost_hosts and has_better):
                self._places[rank] = spare.pop(0)
                if old:
                    self._announce(f"rank {rank} moves from {old[0]} to {self._places[rank][0]}.")
        return len(self._places)

    def _connect(self) -> None:
        """A script may call ``init`` again after ``shutdown``, and then gets no state."""
        offers = [] if self._membership else self._kept
        self._short_since = None
        self._lost_hosts -= {worker.host for worker in self.workers}
        self._membership = Membership(
            next(self._memberships),
            self.workers,
            "train",
            is_elastic=False,
            offers=[dict(offer.facts, rank=offer.worker.number) for offer in offers],
        )

    def _wind_up(self, attempt: _Attempt) -> None:
        for worker in self.workers:
            if worker.phase == Phase.LEAVING:
                worker.phase = Phase.RUNNING
                worker.process.send({"kind": "refuse", "reason": attempt.cause})
            # A signal that stops the job has its own deadline, and a worker may be saving for it.
            is_overdue = self._now > attempt.deadline and not self.is_finishing
            if worker.phase in (Phase.STARTING, Phase.READY) or is_overdue:
                self.drop(worker)
        if not self.workers and not self.is_finishing:
            self._prepare_restart(attempt)

    def _prepare_restart(self, attempt: _Attempt) -> None:
        self._attempt = None
        if attempt.offers or attempt.obstacle:
            self._keep(attempt.offers)
        self._lost_hosts -= {offer.worker.host for offer in attempt.offers}
        self._keep([x for x in self._kept if x.worker.host not in self._lost_hosts])
        if attempt.obstacle:
            self._keep([])
        if attempt.is_unreachable:  # the script has not run, so this is no restart
            self._start_at = self._now + _RETRY_SECONDS
            lost = [slot for slot in self._places.values() if slot[0] in self._lost_hosts]
            return self._wait_for(len(self._places), len(self._places) - len(lost))
        if attempt.refusal and not attempt.loss:
            return self._announce(_AFRESH.format(attempt.refusal))
        most = self._policy.max_restarts
        if self._resets >= most:
            raise RuntimeError(f"The job has used the {most} restarts it may take: {attempt.cause}")
        self._resets += 1
        if not attempt.loss:
            self._announce(str(attempt.error))
        plan = _AFRESH.format(attempt.obstacle or "no survivor has a state to hand over")
        if self._kept:
            worker, facts = self._kept[0]
            plan = f"rank {worker.number} hands over its state, to go on from {facts['label']}."
        self._announce(f"restart {self._resets} of {most}: {plan}")
