"""Holds an elastic job's membership: it starts workers, notices losses, and gives out ranks.

A worker says:                              and is answered:
    ready    it is in ``init``                  assign, once all members have stopped; or refuse
    gather   a value, for some ranks            gathered, or refuse if a member was lost
    synced   it holds the training state
    leave    it is at its exit                  release, once all members have stopped

Unasked, a member is told ``fail`` when another is lost, and ``update`` when workers are to be added
or removed at the next commit.
"""

import itertools
import queue
import signal
import time
from typing import Any, Callable, List, Optional, Tuple

from hvd_tf._core.bootstrap.driver_link import Message
from hvd_tf._elastic.discovery import Poller
from hvd_tf._elastic.membership import Membership, arrange
from hvd_tf._elastic.policy import Policy
from hvd_tf._elastic.slots import Slots
from hvd_tf._elastic.worker import Phase, Process, Worker, describe_exit

_TICK_SECONDS = 0.1
_START_SECONDS = 30  # for a first sign of life, which ssh or Ray may delay
# Errors that come back without a commit in between are the script's, and no reset will cure them.
_MOST_ERRORS_IN_A_ROW = 5
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
# Other signals may come from outside, or from a batch that always exhausts the memory.
_MOST_KILLS_IN_A_ROW = 20


class Driver:
    """``on_message`` gets the kinds of message that are the launcher's own."""

    def __init__(
        self,
        policy: Policy,
        discovery: Any,
        start: Callable[[Worker], Process],
        announce: Callable[[str], None],
        on_message: Callable[[Worker, Message], None],
    ) -> None:
        self.workers: List[Worker] = []  # those that have not exited
        self.is_finishing = False  # if so, no worker is started any more
        self._policy, self._discovery, self._start = policy, discovery, start
        self._announce, self._on_message = announce, on_message
        self._events: queue.SimpleQueue[Tuple[Worker, Message]] = queue.SimpleQueue()
        self._numbers, self._memberships = itertools.count(), itertools.count()
        self._slots = Slots(policy)
        self._membership: Optional[Membership] = None
        self._has_founders = self._has_synced = False
        self._resets = self._errors_in_a_row = self._kills_in_a_row = 0
        self._failure: Optional[str] = None
        # It stands still while the driver does, so that no worker is blamed for that silence.
        self._now = 0.0
        self._short_since: Optional[float] = None

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Returns when the job has finished, and raises ``RuntimeError`` if it has failed."""
        poller = Poller(self._discovery, self._announce)
        try:
            while self.workers or not self.is_finishing:
                self._slots.hosts = poller.hosts
                on_tick()
                self._advance()
                self._take_events()
        finally:
            poller.stop()
            self.is_finishing = True
            for worker in self.workers:
                self.drop(worker)
            while self.workers:
                self._take_events()
        if self._failure:
            raise RuntimeError(self._failure)
        last = self._membership.workers if self._membership and self._has_synced else []
        if last and last[0].first_rank != 0:
            self._announce(
                "the job has ended with no worker that started as rank 0. Whatever the script set "
                "up under `if hvd.rank() == 0`, such as its checkpoints, stopped with that worker."
            )

    def drop(self, worker: Worker) -> None:
        if worker.phase != Phase.DROPPED:
            worker.phase = Phase.DROPPED
            worker.process.kill()

    def _take_events(self) -> None:
        before = time.monotonic()
        try:
            events = [self._events.get(timeout=_TICK_SECONDS)]
        except queue.Empty:
            events = []
        self._now += min(time.monotonic() - before, 2 * _TICK_SECONDS)
        events += [self._events.get() for _ in range(self._events.qsize())]
        for worker, message in events:
            worker.heard_at = self._now
            if message["kind"] == "exit":
                self._on_exit(worker, message["status"])
            else:
                self._handle(worker, message)

    def _handle(self, worker: Worker, message: Message) -> None:
        kind, membership = message["kind"], self._membership
        if kind not in ("heartbeat", "ready", "gather", "synced", "leave"):
            self._on_message(worker, message)
        elif worker.phase == Phase.DROPPED:
            pass
        elif kind == "ready":
            worker.phase, worker.first_rank = Phase.READY, message["first_rank"]
            if message["has_advanced"]:
                self._errors_in_a_row = self._kills_in_a_row = 0
            if message["error"] and membership and not membership.failure:
                self._announce(f"{worker} asks for a reset: {message['error']}")
                self._errors_in_a_row += 1
                membership.fail(f"{worker} has failed: {message['error']}")
        elif kind == "gather" and membership and worker.rank is not None:
            membership.gather(worker.rank, message["ranks"], message["value"])
        elif kind == "synced":
            worker.has_state = worker.has_trained = self._has_synced = True
            worker.first_rank = message["first_rank"]
        elif kind == "leave":
            worker.phase = Phase.LEAVING

    def _on_exit(self, worker: Worker, status: Optional[int]) -> None:
        self.workers.remove(worker)
        if worker.phase == Phase.DROPPED:
            return
        if status == 0 and (worker.rank is not None or not self._membership):
            self.is_finishing = True
            if worker.phase == Phase.RUNNING and self._membership:
                self._membership.fail(f"{worker} has finished.")
            return
        # A shell reports a signal as 128 plus its number, and a signal is not the script's error.
        is_error = status is not None and 0 < status < 128
        if status is not None and worker.rank is not None and self._membership:
            is_crash = (-status if status < 0 else status - 128) in _CRASHES
            self._errors_in_a_row += is_error or is_crash
            self._kills_in_a_row += not self._membership.has_lost_worker
        self._lose(worker, describe_exit(status), is_error)
        if is_error and worker.rank is not None and not (worker.is_founder or worker.has_trained):
            self._announce(
                "it had not synced yet. Until a new worker reaches hvd.elastic.run, the others "
                "count as having called join(), so move any broadcast into the state."
            )

    def _lose(self, worker: Worker, how: str, is_error: bool = False) -> None:
        reason = f"{worker} {how}."
        self._announce(reason)
        self._slots.note_failure(worker, self._now)
        # Unless a reset follows, the job has failed: rank 0, say, may have been saving the model.
        if worker.rank == 0 or (is_error and (worker.rank is not None or not self._membership)):
            self._failure = self._failure or reason
        if self._membership and worker.rank is not None:
            self._membership.has_lost_worker = True
            self._membership.fail(reason)

    def _drop_silent_workers(self) -> None:
        for worker in self.workers:
            is_starting = worker.phase == Phase.STARTING
            limit = max(self._policy.silence, _START_SECONDS * is_starting)
            if worker.phase != Phase.DROPPED and self._now - worker.heard_at > limit:
                self._lose(worker, f"has not answered for {limit:g} s, and is dropped")
                self.drop(worker)

    def _advance(self) -> None:
        self._drop_silent_workers()
        for worker in self.workers:
            is_unwanted = not self._slots.holds(worker) or (self.is_finishing and self._membership)
            if worker.rank is None and is_unwanted:
                self.drop(worker)
        members = [worker for worker in self.workers if worker.rank is not None]
        if not any(worker.phase == Phase.RUNNING for worker in members):
            self._between_memberships(members)
        elif self._membership and any(map(self._awaits_reset, self.workers)):
            self._membership.announce_update()
        if not self.is_finishing:
            self._fill_slots()

    def _awaits_reset(self, worker: Worker) -> bool:
        if worker.rank is None:
            return worker.phase == Phase.READY
        return not self._slots.holds(worker)

    def _fill_slots(self) -> None:
        free = self._slots.free(self.workers, self._now)
        if not self._has_founders and (self.workers or len(free) < self._policy.start_size):
            return self._wait_for(self._policy.start_size, len(free))
        for host, slot in free:
            worker = Worker(
                next(self._numbers), host, slot, not self._has_founders, self._now, self._emit
            )
            worker.process = self._start(worker)
            self.workers.append(worker)
        if not self._has_founders:
            self._has_founders, self._short_since = True, None

    def _emit(self, worker: Worker, message: Message) -> None:
        self._events.put((worker, message))

    def _wait_for(self, needed: int, found: int) -> None:
        if self._short_since is None:
            self._short_since = self._now
            if sum(self._slots.hosts.values()) < needed:
                self._announce(f"waiting for {needed} slots. The hosts are {self._slots.hosts}.")
        if self._now - self._short_since > self._policy.timeout:
            raise RuntimeError(
                f"The job needs {needed} workers, but has had only {found} for the "
                f"{self._policy.timeout:g} s of its elastic timeout."
            )

    def _release(self) -> None:
        """No rank is running, so none needs another's connection any more."""
        for worker in self.workers:
            if worker.phase == Phase.LEAVING:
                worker.phase = Phase.RELEASED
                worker.process.send({"kind": "release"})

    def _between_memberships(self, members: List[Worker]) -> None:
        self._release()
        # An exit status tells whether the job is finishing, and a frozen rank must be gone.
        if not self._has_founders or any(worker.phase != Phase.READY for worker in members):
            return
        ready = [worker for worker in self.workers if worker.phase == Phase.READY]
        if self.is_finishing and not (self._membership and self._membership.has_lost_worker):
            for worker in ready:
                worker.phase = Phase.RELEASED
                reason = "A worker has finished while others train. All must run the same steps."
                worker.process.send({"kind": "refuse", "reason": reason})
        elif not self._membership:
            founders = [worker for worker in self.workers if worker.is_founder]
            if not founders:
                raise RuntimeError("Every worker has failed before training began.")
            if all(worker.phase == Phase.READY for worker in founders):
                self._form(ready)
        elif any(worker.has_state for worker in members):
            self._form(ready)
        elif members and not (self._has_synced or self.is_finishing):
            self._restart()
        elif not self.is_finishing:
            raise RuntimeError("Every worker that held the training state has failed.")

    def _restart(self) -> None:
        """Only the first rank 0 may have loaded a checkpoint, so no other can take its place."""
        self._count_reset()
        self._announce("rank 0 was lost before it had shared its state. All workers start again.")
        for worker in self.workers:
            self.drop(worker)
        self._membership, self._has_founders = None, False

    def _count_reset(self) -> None:
        self._resets += 1
        cause = self._membership and self._membership.failure or "the hosts have changed."
        if self._resets > self._policy.reset_limit:
            limit = self._policy.reset_limit
            raise RuntimeError(f"The job has passed its limit of {limit} resets: {cause}")
        if self._errors_in_a_row >= _MOST_ERRORS_IN_A_ROW:
            raise RuntimeError(
                f"{self._errors_in_a_row} errors came with no commit between: {cause}"
            )
        if self._kills_in_a_row >= _MOST_KILLS_IN_A_ROW:
            raise RuntimeError(
                f"{self._kills_in_a_row} losses came with no commit between: {cause}"
            )

    def _form(self, ready: List[Worker]) -> None:
        chosen = list(filter(self._slots.holds, ready))
        if len(chosen) < self._policy.min_size and not self.is_finishing:
            return self._wait_for(self._policy.min_size, len(chosen))
        if not any(worker.has_state for worker in chosen):
            # These have lost their slots, but stay until the others have their state.
            chosen += [worker for worker in ready if worker.has_state]
        last = self._membership
        is_reset = last is not None and (last.stage == "train" or last.failure is not None)
        if is_reset:
            self._count_reset()
        for worker in ready:
            if worker not in chosen:
                worker.rank = None
                self.drop(worker)
        self._short_since = self._failure = None
        ranks, stage = arrange(chosen, self._slots.holds)
        self._membership = Membership(next(self._memberships), ranks, stage, is_elastic=True)
        ranks[0].has_state |= last is None
        if is_reset:
            self._announce(f"after reset {self._resets}, the job's size is {len(chosen)}.")
