"""One job's running actors. Any failure ends them all, since the others may be waiting for it."""

import contextlib
import itertools
import threading
import time
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence

import ray
from ray.exceptions import RayActorError, RayError

from hvd_tf._core.bootstrap import interfaces
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._ray.coordinator import Coordinator
from hvd_tf._ray.placement import Placement
from hvd_tf._ray.worker import BaseHorovodWorker

# The worker that caused a failure may report after those that it made fail, so we wait for it.
_GRACE_SECONDS = 0.5
_DISCONNECT_SECONDS = 2


class WorkerGroup:
    def __init__(self, placement: Placement) -> None:
        self.workers: List[Any] = []  # by rank
        self.coordinator: Any = None
        self._placement: Optional[Placement] = placement
        self._hostnames: List[str] = []
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._placement is not None

    def start(self, settings: Any, extra_env: Dict[str, Any]) -> None:
        placement: Any = self._placement
        with self._ending_on_failure():
            placement.wait(settings.placement_group_timeout_s)
            actor: Any = ray.remote(BaseHorovodWorker)
            self.workers = [actor.options(**each).remote() for each in placement.actor_options()]
            coordinator: Any = ray.remote(Coordinator).options(
                num_cpus=0, max_concurrency=len(self.workers) + 2, scheduling_strategy="DEFAULT"
            )
            self.coordinator = coordinator.remote(len(self.workers))
            calls = [worker._locate.remote() for worker in self.workers]
            _require(calls, settings.timeout_s, "started", placement.shortage)
            hosts = self._rank_by_host(ray.get(calls))

            shared = interfaces.variables(sorted(settings.nics or []))
            size = len(self.workers)
            calls = [
                worker._connect.remote(rank, size, self.coordinator, {**env, **shared, **extra_env})
                for rank, (worker, env) in enumerate(zip(self.workers, _environments(hosts)))
            ]
            self._await(calls, timeout=settings.timeout_s)
            hint = "Check that the hosts reach each other, or name their interfaces in nics."
            _require(calls, 0, "connected", lambda: hint)

    def _rank_by_host(self, places: Sequence[Any]) -> List[List[Any]]:
        """Numbers the workers host by host. Fuller hosts go first, as cross ranks assume."""
        by_node: Dict[str, List[int]] = {}
        for index, (node, _, _) in enumerate(places):
            by_node.setdefault(node, []).append(index)
        hosts = sorted(by_node.values(), key=len, reverse=True)
        order = list(itertools.chain(*hosts))
        self.workers = [self.workers[index] for index in order]
        self._hostnames = [places[index][1] for index in order]
        return [[places[index] for index in host] for host in hosts]

    def results(self, calls: List[Any], on_message: Optional[Callable[[Any], None]] = None) -> Any:
        """Takes a call for each rank, from rank 0 on, and handles what workers tell the driver."""
        with self._ending_on_failure():
            while on_message:
                is_done = self._await(calls, timeout=0.1)
                for message in ray.get(self.coordinator.take_messages.remote()):
                    on_message(message)
                if is_done:
                    break
            self._await(calls)
            return ray.get(calls)

    def watch(self, calls: List[Any]) -> None:
        """Cleans up after calls for which the script waits by itself."""

        def wait() -> None:
            with contextlib.suppress(Exception), self._ending_on_failure():
                self._await(calls)

        threading.Thread(target=wait, name="hvd_tf watcher", daemon=True).start()

    def _await(self, calls: List[Any], timeout: Optional[float] = None) -> bool:
        """Returns whether all have finished, and raises as soon as one has failed."""
        waiting = calls
        while waiting:
            done, waiting = ray.wait(waiting, timeout=timeout)
            if not done:
                return False
            if _failure(done[0]):
                time.sleep(_GRACE_SECONDS)
                done += waiting and ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
                raise self._cause({calls.index(call): _failure(call) for call in done})
        return True

    def _cause(self, failures: Dict[int, Any]) -> BaseException:
        ranks = [rank for rank, error in failures.items() if error]
        rank = min(ranks, key=lambda rank: isinstance(failures[rank], HorovodInternalError))
        if not isinstance(failures[rank], RayActorError):
            return failures[rank]
        where = f"rank {rank} on {self._hostnames[rank]}"
        return RayActorError(error_msg=f"hvd_tf: {where} has died. {failures[rank]}")

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        if self.is_running and ray.is_initialized():
            calls = [worker._disconnect.remote() for worker in self.workers]
            ray.wait(calls, num_returns=len(calls), timeout=_DISCONNECT_SECONDS)
        self.kill()

    def kill(self) -> None:
        with self._lock:
            placement, self._placement = self._placement, None
            if placement and ray.is_initialized():
                for actor in filter(None, [*self.workers, self.coordinator]):
                    ray.kill(actor)
                placement.release()


def _failure(call: Any) -> Optional[RayError]:
    try:
        ray.get(call)
    except RayError as error:
        return error
    return None


def _require(calls: List[Any], seconds: float, state: str, advice: Callable[[], str]) -> None:
    late = ray.wait(calls, num_returns=len(calls), timeout=seconds)[1]
    if late:
        raise TimeoutError(
            f"{len(late)} of {len(calls)} workers had not {state} within the settings' timeout_s. "
            + advice()
        )


def _environments(hosts: List[List[Any]]) -> Iterator[Dict[str, Any]]:
    """The variables that Horovod sets for each rank, in rank order."""
    ranks, size = itertools.count(), sum(map(len, hosts))
    for host, places in enumerate(hosts):
        # Each worker's first GPU comes first, so that a script can choose by local rank.
        columns = itertools.zip_longest(*(gpus for _, _, gpus in places))
        gpus = [str(gpu) for column in columns for gpu in column if gpu is not None]
        for local_rank, (node, _, _) in enumerate(places):
            yield {
                "HOROVOD_RANK": next(ranks),
                "HOROVOD_SIZE": size,
                "HOROVOD_LOCAL_RANK": local_rank,
                "HOROVOD_LOCAL_SIZE": len(places),
                "HOROVOD_CROSS_RANK": host,  # no earlier host has fewer ranks
                "HOROVOD_CROSS_SIZE": sum(len(other) > local_rank for other in hosts),
                "HOROVOD_HOSTNAME": node,
                **({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}),
            }
