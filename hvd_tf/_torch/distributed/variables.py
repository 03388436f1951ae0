"""Tells the libraries above ``torch.distributed`` about the job, as ``torchrun`` would.

Hugging Face's accelerate goes by these variables, and not by the group that exists. Without them,
every rank of its Trainer trains alone.
"""

import os

import torch

from hvd_tf._core import job
from hvd_tf._core.bootstrap import subprocesses, torchrun
from hvd_tf._torch.distributed import trainers

_are_exported = False


def are_exported() -> bool:
    return _are_exported


def export() -> None:
    """For a default group that has just formed."""
    global _are_exported
    topology = job.current()
    if job.size() == 1 and not topology.is_elastic:
        return
    if not topology.is_elastic and trainers.has_accelerate_started_alone():
        raise RuntimeError(
            f"accelerate was set up before init_process_group, so each of the {job.size()} ranks "
            "would train alone. Call init_process_group before making TrainingArguments or an "
            "Accelerator."
        )
    _are_exported = True
    place = {
        "RANK": job.rank(),
        "WORLD_SIZE": job.size(),
        "LOCAL_RANK": job.local_rank(),
        "LOCAL_WORLD_SIZE": job.local_size(),
    }
    for name, value in place.items():
        # Under MPI or after an elastic reset, a value that is there describes another job.
        if name not in os.environ or not torchrun.has_started():
            os.environ[name] = str(value)
    if job.local_size() < job.size():  # accelerate demands it, though the group has formed
        os.environ.setdefault("MASTER_ADDR", topology.hostnames[0])
    if not torch.accelerator.is_available():  # accelerate joins CPU processes only on request
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    subprocesses.claim_place()
