"""Horovod's older interface to elastic training on Ray."""

import dataclasses
from typing import Any, Callable, Dict, List, Optional, Sequence

from hvd_tf._ray.executor import RayExecutor, Settings


@dataclasses.dataclass
class ElasticSettings(Settings):
    options: Dict[str, Any] = dataclasses.field(default_factory=dict)  # for RayExecutor


class ElasticRayExecutor:
    """``RayExecutor`` with ``min_workers``, under its older names.

    Args:
        settings: From ``create_settings``.
        use_gpu: Whether Ray reserves GPUs as well.
        cpus_per_slot, gpus_per_slot: What Ray reserves for each worker.
        env_vars: Environment variables for the workers.
        override_discovery: If False, ``settings.discovery`` says which hosts to use.

    Raises:
        ValueError: The settings are invalid.

    Example:
        >>> executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(min_num_proc=2))
        >>> executor.start()
        >>> results = executor.run(train)
    """

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: Optional[int] = None,
        reset_limit: Optional[int] = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: Optional[str] = None,
        nics: Any = None,
        min_np: Optional[int] = None,
        max_np: Optional[int] = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        """Makes the ``settings`` of an executor.

        Args:
            min_num_proc, max_num_proc: ``RayExecutor``'s ``min_workers`` and ``max_workers``.
            min_np, max_np: Their deprecated names.
            reset_limit, elastic_timeout: As for ``RayExecutor``.
            timeout_s, ssh_identity_file, nics: As for its ``create_settings``.
            kwargs: May hold ``cooldown_range``.

        Example:
            >>> settings = ElasticRayExecutor.create_settings(min_num_proc=2, max_num_proc=8)
        """
        options = dict(
            min_workers=min_np or min_num_proc,
            max_workers=max_np or max_num_proc,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            cooldown_range=kwargs.get("cooldown_range"),
        )
        return ElasticSettings(timeout_s, ssh_identity_file, elastic_timeout, nics, options=options)

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: Optional[int] = None,
        env_vars: Optional[Dict[str, Any]] = None,
        override_discovery: bool = True,
    ) -> None:
        self.settings, self._env_vars = settings, env_vars
        self._executor = RayExecutor(
            settings,
            use_gpu=use_gpu,
            cpus_per_worker=cpus_per_slot,
            gpus_per_worker=gpus_per_slot,
            override_discovery=override_discovery,
            **settings.options,
        )

    def start(self) -> None:
        """Waits until the cluster has slots for the least number of workers."""
        self._executor.start(extra_env_vars=self._env_vars)

    def run(
        self, worker_fn: Callable[[], Any], callbacks: Optional[Sequence[Any]] = None
    ) -> List[Any]:
        """As ``RayExecutor.run``.

        Args:
            worker_fn: Calls ``init``, and then a function that ``elastic.run`` decorates.
            callbacks: Each gets every dict that a worker gives to ``ray_logger.log``.

        Raises:
            RuntimeError: The job has failed.

        Example:
            >>> results = executor.run(train)
        """
        return self._executor.run(worker_fn, callbacks=callbacks)
