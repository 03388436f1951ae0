"""Whether this process is one of several ranks, found without starting the job."""

import multiprocessing
import os

from hvd_tf._core import job
from hvd_tf._core.bootstrap import compat, driver_link, launchers, subprocesses

# The innermost launcher comes first: mpirun and hvdrun may run inside srun.
_SIZES = (
    compat.OPEN_MPI_SIZE,
    compat.PMI_SIZE,
    "HOROVOD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "WORLD_SIZE",
)


def size() -> int:
    if job.is_initialized():
        return job.size()
    names = ("WORLD_SIZE",) if "TORCHELASTIC_RUN_ID" in os.environ else _SIZES
    return next(filter(None, map(launchers.stated, names)), 1)


def exist() -> bool:
    if multiprocessing.current_process().name != "MainProcess":  # such as a DataLoader's worker
        return False
    return not subprocesses.is_no_rank() and (driver_link.exists() or size() > 1)
