"""The actor that is one rank."""

import os
import socket
from typing import Any, Callable, Dict, List, Sequence, Tuple

import ray

from hvd_tf._core.bootstrap import mpi, startup
from hvd_tf._ray.coordinator import CoordinatorStore

_coordinator: Any = None


def tell_driver(message: Any) -> None:
    ray.get(_coordinator.put_message.remote(message))


class BaseHorovodWorker:
    """The class of the actors that ``RayExecutor`` starts, one for each rank.

    Example:
        >>> worker = ray.remote(BaseHorovodWorker).remote()
        >>> ray.get(worker.hostname.remote())
    """

    executable: Any = None

    def __repr__(self) -> str:
        """Ray puts this in the worker's tracebacks."""
        return f"rank {os.environ['HOROVOD_RANK']}" if _coordinator else "BaseHorovodWorker"

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> List[Any]:
        return ray.get_gpu_ids()

    def env_vars(self) -> Dict[str, str]:
        return dict(os.environ)

    def update_env_vars(self, env_vars: Dict[str, Any]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def start_executable(
        self, executable_cls: Any = None, executable_args: Any = None, executable_kwargs: Any = None
    ) -> None:
        if executable_cls:
            self.executable = executable_cls(*(executable_args or []), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], Any]) -> Any:
        return func(self.executable)

    def _run(self, call: Tuple[Callable[..., Any], Sequence[Any], Dict[str, Any]]) -> Any:
        function, args, kwargs = call
        return function(*args, **kwargs)

    def _locate(self) -> Tuple[str, str, List[Any]]:
        return self.node_id(), self.hostname(), self.get_gpu_ids()

    def _connect(self, rank: int, size: int, coordinator: Any, env: Dict[str, Any]) -> None:
        global _coordinator
        _coordinator = coordinator
        self.update_env_vars(env)
        # The driver ends the workers, and one that exits must not wait for those it has killed.
        store = CoordinatorStore(coordinator)
        mpi.start_from_store(store, rank, size, self.node_id(), finalize_at_exit=False)

    def _disconnect(self) -> None:
        startup.shutdown()
        startup.close()
