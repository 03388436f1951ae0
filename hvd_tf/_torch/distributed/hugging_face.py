"""Has accelerate, and so Hugging Face's Trainer, take the ranks of ``hvdrun`` for one job.

It goes by torchrun's variables. Without them, every rank would train alone.
"""

import functools
import multiprocessing
from typing import Any

import torch
import torch.distributed as dist

from hvd_tf._core import job
from hvd_tf._core.bootstrap import driver_link, launchers
from hvd_tf._torch.distributed import backend, rendezvous, variables

_ON_PURPOSE = "To keep it on one rank on purpose, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."


class Loader:
    """Loads ``accelerate.state`` as its own loader would, and wraps what sets up its state."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def exec_module(self, module: Any) -> None:
        self._usual.exec_module(module)
        module.PartialState.__init__ = _in_one_job(module.PartialState.__init__)


def _in_one_job(usual: Any) -> Any:
    @functools.wraps(usual)
    def set_up(state: Any, cpu: bool = False, **options: Any) -> None:
        if state._shared_state or not _has_peers():
            return usual(state, cpu, **options)
        if options.get("backend") in (None, backend.NAME):
            options.pop("backend", None)  # accelerate refuses names that it does not know
            _form_group(options.get("timeout"))
        usual(state, cpu or not torch.accelerator.is_available(), **options)
        if state.num_processes == 1 and not driver_link.exists():
            state._reset_state()
            raise RuntimeError(
                "accelerate sees only this process, so each rank of hvdrun would train alone. "
                f'Leave the group to it, or use the "hvd_tf" back end. {_ON_PURPOSE}'
            )

    return set_up


def _has_peers() -> bool:
    if multiprocessing.current_process().name != "MainProcess":  # such as a DataLoader's worker
        return False
    return driver_link.exists() or launchers.stated("HOROVOD_SIZE") > 1


def _form_group(timeout: Any) -> None:
    if dist.is_initialized():
        return
    if job.is_initialized() and job.size() > 1 and not variables.are_exported():
        # Such a script may have divided the data already, and accelerate would do so again.
        raise RuntimeError(
            "accelerate does not know of hvd.init(), so each rank would train alone. To train as "
            f'one job, call torch.distributed.init_process_group("hvd_tf") first. {_ON_PURPOSE}'
        )
    rendezvous.register()
    dist.init_process_group(backend.NAME, timeout=timeout)
