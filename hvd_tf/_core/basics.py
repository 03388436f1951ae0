"""The public names that every front end has."""

from hvd_tf._core.bootstrap.registry import add_process_set, remove_process_set
from hvd_tf._core.bootstrap.startup import init, shutdown
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.features import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from hvd_tf._core.job import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
)
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._core.reductions import Adasum, Average, Max, Min, Product, Sum
from hvd_tf._core.timeline import start_timeline, stop_timeline
from hvd_tf._core.unsupported import elastic
