"""Has accelerate, and so Hugging Face's Trainer, take the ranks for one job, or else stop.

It goes by torchrun's variables. Without them, every rank would train alone.
"""

import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from hvd_tf._core import job
from hvd_tf._core.bootstrap import compat, driver_link, launchers, subprocesses
from hvd_tf._torch.distributed import peers, trainers, variables

_NAME = "hvd_tf"
_NAME_IT = 'To train as one job, call torch.distributed.init_process_group("hvd_tf") first.'
_ON_PURPOSE = f"To keep it on one rank on purpose, set {trainers.SWITCH}=0."
# From these, accelerate concludes that it is one of several processes.
_PLACE = (*subprocesses.TORCH_PLACE, compat.PMI_SIZE, compat.OPEN_MPI_SIZE, "MV2_COMM_WORLD_SIZE")


def wrap_set_up() -> None:
    """Call it once, when ``accelerate.state`` has been imported."""
    if not (peers.exist() or subprocesses.is_no_rank()):
        return
    if peers.exist() and trainers.has_accelerate_started_alone():
        raise RuntimeError(
            f"accelerate was set up before hvd_tf was loaded, so each of the {peers.size()} ranks "
            "would train alone. Import hvd_tf.torch before making TrainingArguments or an "
            f"Accelerator. {_ON_PURPOSE}"
        )
    state_class = sys.modules["accelerate.state"].PartialState
    state_class.__init__ = _in_one_job(state_class.__init__)


def _in_one_job(usual: Any) -> Any:
    @functools.wraps(usual)
    def set_up(state: Any, cpu: bool = False, **options: Any) -> None:
        if state._shared_state:
            return usual(state, cpu, **options)
        if not peers.exist():
            _forget_place_of_parent()
            return usual(state, cpu, **options)
        backend = options.get("backend")
        if backend == _NAME or (backend is None and not _knows_of_the_job()):
            options.pop("backend", None)  # accelerate refuses names that it does not know
            _form_group(options.get("timeout"))
        # accelerate joins CPU processes only on request.
        cpu = cpu or not (torch.accelerator.is_available() or _knows_of_the_job())
        usual(state, cpu, **options)
        if state.num_processes == 1 and not driver_link.exists():
            state._reset_state()
            raise RuntimeError(
                f"accelerate sees only this process, so each of the {peers.size()} ranks would "
                f"train alone. {_NAME_IT} {_ON_PURPOSE}"
            )

    return set_up


def _forget_place_of_parent() -> None:
    """accelerate would take a rank's subprocess for that rank, and wait for its peers."""
    if subprocesses.is_no_rank():
        for name in _PLACE:
            os.environ.pop(name, None)


def _knows_of_the_job() -> bool:
    """Whether torchrun or the script has set accelerate's variables, so that it forms the group."""
    are_set = "LOCAL_RANK" in os.environ and launchers.stated("WORLD_SIZE") == peers.size()
    return are_set and not (variables.are_exported() or trainers.is_rank_of_hvdrun())


def _form_group(timeout: Any) -> None:
    if dist.is_initialized():
        return
    if job.is_initialized() and job.size() > 1 and not variables.are_exported():
        # Such a script may have divided the data already, and accelerate would do so again.
        raise RuntimeError(
            "accelerate does not know of hvd.init(), so each rank would train alone. "
            f"{_NAME_IT} {_ON_PURPOSE}"
        )
    from hvd_tf._torch.distributed import rendezvous  # whose import may be what loads this file

    rendezvous.register()
    dist.init_process_group(_NAME, timeout=timeout)
