"""Horovod's interface to Ray."""

import dataclasses
import functools
import numbers
import os
from typing import Any, Callable, Dict, List, Optional, Set

import ray

from hvd_tf._elastic.policy import Policy
from hvd_tf._ray.elastic import ElasticGroup
from hvd_tf._ray.placement import Demand, Placement
from hvd_tf._ray.worker_group import WorkerGroup


@dataclasses.dataclass
class Settings:
    timeout_s: float
    ssh_identity_file: Optional[str]
    placement_group_timeout_s: float
    nics: Optional[Set[str]]
    discovery: Any = None


class RayExecutor:
    """Runs functions on Ray actors. Give ``num_workers``, ``num_hosts`` or ``min_workers``.

    Args:
        settings: From ``create_settings``.
        num_workers: The number of workers, packed wherever they fit.
        num_hosts: The number of nodes, each with ``num_workers_per_host`` workers.
        num_workers_per_host: Goes with ``num_hosts``.
        cpus_per_worker: The CPUs that Ray reserves for each.
        use_gpu: Whether Ray reserves GPUs as well.
        gpus_per_worker: How many; one by default.
        use_current_placement_group: Inside a placement group, such as a Tune trial's, use that one.
        min_workers, max_workers: These ask for elastic training, on as many nodes as there are.
        reset_limit, cooldown_range, elastic_timeout: As hvdrun's elastic flags.
        override_discovery: If False, ``settings.discovery`` says which hosts an elastic job uses.

    Raises:
        ValueError: The counts are missing, invalid or in conflict.

    Example:
        >>> executor = RayExecutor(num_workers=4)
        >>> executor.start()
        >>> results = executor.run(train, args=[0.1])
        >>> executor.shutdown()
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: Optional[str] = None,
        ssh_str: Optional[str] = None,
        placement_group_timeout_s: float = 100,
        nics: Optional[Set[str]] = None,
    ) -> Settings:
        """Makes the ``settings`` of an executor.

        Args:
            timeout_s: The limit on starting and on connecting the workers.
            ssh_identity_file: Where to write ``ssh_str``. hvd_tf itself uses no ssh on Ray.
            ssh_str: A private key, written only if that file does not exist.
            placement_group_timeout_s: The limit on waiting for resources.
            nics: The network interfaces for MPI and NCCL.

        Example:
            >>> settings = RayExecutor.create_settings(timeout_s=60, nics={"eth0"})
        """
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
        if min_workers and (num_workers or num_hosts):
            raise ValueError(
                f"Give min_workers={min_workers} or num_workers={num_workers or num_hosts}."
            )
        self._policy = None
        if min_workers:
            self._policy = Policy(
                min_workers, None, max_workers, elastic_timeout, None, reset_limit, cooldown_range
            )
            num_workers = min_workers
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
        self._finds_hosts = override_discovery
        self._elastic: Optional[ElasticGroup] = None

    def start(
        self,
        executable_cls: Any = None,
        executable_args: Optional[List[Any]] = None,
        executable_kwargs: Optional[Dict[str, Any]] = None,
        extra_env_vars: Optional[Dict[str, Any]] = None,
    ) -> None:
        """Starts the workers. Code that runs there calls ``hvd.init()`` itself.

        Args:
            executable_cls: A class, of which each worker makes an instance for ``execute``.
            executable_args: Its positional arguments.
            executable_kwargs: Its keyword arguments.
            extra_env_vars: Environment variables for the workers.

        Raises:
            RuntimeError: The executor is running already.
            TimeoutError: The cluster lacks the resources, or the workers did not connect.
            ValueError: The inherited placement group is too small.

        Example:
            >>> executor.start(Trainer, executable_kwargs={"rate": 0.1})
        """
        if self._group and self._group.is_running:
            raise RuntimeError("This RayExecutor is running already. Call shutdown() first.")
        if not ray.is_initialized():
            ray.init()
        if self._policy:
            discovery = None if self._finds_hosts else self.settings.discovery
            demand, env = self._demand, extra_env_vars or {}
            self._elastic = ElasticGroup(
                self._policy, discovery, demand.cpus, demand.gpus, env, self.settings.nics
            )
            self._executable = executable_cls and functools.partial(
                executable_cls, *(executable_args or []), **(executable_kwargs or {})
            )
            return self._elastic.wait_for_slots()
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
        """Runs ``fn(*args, **kwargs)`` on all workers, and returns the results in rank order.

        Args:
            fn: The function.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            callbacks: In an elastic job, each gets every dict that is given to ``ray_logger.log``.

        Raises:
            RuntimeError: The executor has no workers.
            ray.exceptions.RayError: A worker raised or died. All workers are then ended.

        Example:
            >>> losses = executor.run(train, args=[0.1])
        """
        if self._elastic:
            return self._elastic.run(
                functools.partial(fn, *(args or []), **(kwargs or {})), callbacks
            )
        return self._running().results(self._begin(fn, args, kwargs))

    def run_remote(self, fn: Callable[..., Any], args: Any = None, kwargs: Any = None) -> List[Any]:
        """Starts ``fn(*args, **kwargs)`` on all workers, and returns ``ObjectRef``s at once.

        Args:
            fn: The function.
            args: Its positional arguments.
            kwargs: Its keyword arguments.

        Raises:
            RuntimeError: The executor has no workers.

        Example:
            >>> losses = ray.get(executor.run_remote(train, args=[0.1]))
        """
        calls = self._begin(fn, args, kwargs)
        self._running().watch(list(calls))
        return calls

    def execute(self, fn: Callable[[Any], Any], callbacks: Any = None) -> List[Any]:
        """Runs ``fn(instance)`` on all workers, and returns the results in rank order.

        Args:
            fn: Takes the worker's instance of the class given to ``start``.
            callbacks: In an elastic job, each gets every dict that is given to ``ray_logger.log``.

        Raises:
            RuntimeError: The executor has no workers.
            ray.exceptions.RayError: A worker raised or died. All workers are then ended.

        Example:
            >>> losses = executor.execute(lambda trainer: trainer.train())
        """
        if self._elastic:
            make = self._executable
            return self._elastic.run(lambda: fn(make and make()), callbacks)
        group = self._running()
        return group.results([worker.execute.remote(fn) for worker in group.workers])

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Runs ``fn(instance)`` on rank 0, and returns the result.

        Args:
            fn: Takes the worker's instance of the class given to ``start``.

        Raises:
            RuntimeError: The executor has no workers.
            ray.exceptions.RayError: A worker raised or died. All workers are then ended.

        Example:
            >>> weights = executor.execute_single(lambda trainer: trainer.weights())
        """
        group = self._running()
        return group.results([group.workers[0].execute.remote(fn)])[0]

    def shutdown(self) -> None:
        """Releases the workers. ``start`` may follow."""
        self._elastic = None
        if self._group:
            self._group.stop()

    def _begin(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> List[Any]:
        workers = self._running().workers
        call = ray.put((fn, args or [], kwargs or {}))
        return [worker._run.remote(call) for worker in workers]

    def _running(self) -> WorkerGroup:
        if self._elastic:
            raise NotImplementedError("An elastic job has workers only during run and execute.")
        if not (self._group and self._group.is_running):
            raise RuntimeError(
                "This RayExecutor has no workers. Call start(), also after shutdown() or a failure."
            )
        return self._group
