"""Horovod's interface to Ray."""

import dataclasses
import numbers
import os
from typing import Any, Callable, Dict, List, Optional, Set

import ray

from hvd_tf._core import unsupported
from hvd_tf._ray.placement import Demand, Placement
from hvd_tf._ray.worker_group import WorkerGroup


@dataclasses.dataclass
class Settings:
    timeout_s: float
    ssh_identity_file: Optional[str]
    placement_group_timeout_s: float
    nics: Optional[Set[str]]


class RayExecutor:
    """Runs functions on a job of Ray actors. Give ``num_workers``, or else ``num_hosts``."""

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: Optional[str] = None,
        ssh_str: Optional[str] = None,
        placement_group_timeout_s: float = 100,
        nics: Optional[Set[str]] = None,
    ) -> Settings:
        if ssh_str and ssh_identity_file and not os.path.exists(ssh_identity_file):
            with open(os.open(ssh_identity_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(ssh_str)
        return Settings(timeout_s, ssh_identity_file, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Optional[Settings] = None,
        num_workers: Optional[int] = None,
        num_hosts: Optional[int] = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: Optional[int] = None,
        use_current_placement_group: bool = True,
        min_workers: Optional[int] = None,
        max_workers: Optional[int] = None,
        reset_limit: Optional[int] = None,
        cooldown_range: Optional[List[int]] = None,
        elastic_timeout: int = 600,
        override_discovery: bool = True,
    ) -> None:
        if max_workers and not (min_workers and min_workers > 0):
            raise ValueError(f"max_workers needs a positive min_workers, not {min_workers!r}.")
        if min_workers and num_workers:
            raise ValueError(f"Give min_workers={min_workers} or num_workers={num_workers}.")
        if min_workers:
            raise NotImplementedError(unsupported.message("elastic training"))
        if (num_workers is None) == (num_hosts is None):
            raise ValueError(
                f"Give one of num_workers and num_hosts, not {num_workers!r} and {num_hosts!r}."
            )
        counts: Dict[str, Any] = dict(
            num_hosts=num_hosts, num_workers_per_host=num_workers_per_host
        )
        for name, count in (
            counts if num_workers is None else {"num_workers": num_workers}
        ).items():
            if not isinstance(count, numbers.Integral) or int(count) < 1:
                raise ValueError(f"{name} must be 1, 2, 3 and so on, not {count!r}.")
        gpus = int(use_gpu) if gpus_per_worker is None else gpus_per_worker
        if gpus < 1 if use_gpu else gpus != 0:
            raise ValueError(f"gpus_per_worker={gpus} does not go with use_gpu={use_gpu}.")
        if cpus_per_worker < 0 or not (cpus_per_worker or gpus):
            raise ValueError(f"cpus_per_worker must be positive, not {cpus_per_worker!r}.")
        self.settings = settings or self.create_settings()
        self.num_workers = num_workers or counts["num_hosts"] * num_workers_per_host
        per_host = num_workers_per_host if num_hosts else None
        self._demand = Demand(self.num_workers, per_host, cpus_per_worker, gpus)
        self._may_inherit = use_current_placement_group
        self._group: Optional[WorkerGroup] = None

    def start(
        self,
        executable_cls: Any = None,
        executable_args: Optional[List[Any]] = None,
        executable_kwargs: Optional[Dict[str, Any]] = None,
        extra_env_vars: Optional[Dict[str, Any]] = None,
    ) -> None:
        """Starts the workers, and an instance of the class in each. Call ``hvd.init()`` there."""
        if self._group and self._group.is_running:
            raise RuntimeError("This RayExecutor is running already. Call shutdown() first.")
        if not ray.is_initialized():
            ray.init()
        group = self._group = WorkerGroup(Placement(self._demand, self._may_inherit))
        group.start(self.settings, extra_env_vars or {})
        arguments = executable_cls, executable_args, executable_kwargs
        try:
            group.results([worker.start_executable.remote(*arguments) for worker in group.workers])
        except BaseException:  # such as a class that cannot be pickled
            group.kill()
            raise

    def run(
        self, fn: Callable[..., Any], args: Any = None, kwargs: Any = None, callbacks: Any = None
    ) -> List[Any]:
        """Runs ``fn(*args, **kwargs)`` on all workers, and returns the results in rank order."""
        return self._running().results(self._begin(fn, args, kwargs))

    def run_remote(self, fn: Callable[..., Any], args: Any = None, kwargs: Any = None) -> List[Any]:
        """The same, but returns ``ObjectRef``s at once."""
        calls = self._begin(fn, args, kwargs)
        self._running().watch(list(calls))
        return calls

    def execute(self, fn: Callable[[Any], Any], callbacks: Any = None) -> List[Any]:
        """Runs ``fn(instance)`` on all workers."""
        group = self._running()
        return group.results([worker.execute.remote(fn) for worker in group.workers])

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Runs ``fn(instance)`` on rank 0."""
        group = self._running()
        return group.results([group.workers[0].execute.remote(fn)])[0]

    def shutdown(self) -> None:
        """Releases the workers. ``start`` may follow."""
        if self._group:
            self._group.stop()

    def _begin(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> List[Any]:
        workers = self._running().workers
        call = ray.put((fn, args or [], kwargs or {}))
        return [worker._run.remote(call) for worker in workers]

    def _running(self) -> WorkerGroup:
        if not (self._group and self._group.is_running):
            raise RuntimeError(
                "This RayExecutor has no workers. Call start(), also after shutdown() or a failure."
            )
        return self._group
