"""The public names that every front end has."""

from hvd_tf._core.bootstrap.registry import (
    add_process_set as add_process_set,
    remove_process_set as remove_process_set,
)
from hvd_tf._core.bootstrap.startup import init as init, shutdown as shutdown
from hvd_tf._core.errors import HorovodInternalError as HorovodInternalError
from hvd_tf._core.features import (
    ccl_built as ccl_built,
    cuda_built as cuda_built,
    ddl_built as ddl_built,
    gloo_built as gloo_built,
    gloo_enabled as gloo_enabled,
    mpi_built as mpi_built,
    mpi_enabled as mpi_enabled,
    mpi_threads_supported as mpi_threads_supported,
    nccl_built as nccl_built,
    rocm_built as rocm_built,
)
from hvd_tf._core.job import (
    cross_rank as cross_rank,
    cross_size as cross_size,
    is_homogeneous as is_homogeneous,
    is_initialized as is_initialized,
    local_rank as local_rank,
    local_size as local_size,
    rank as rank,
    size as size,
)
from hvd_tf._core.process_sets import (
    ProcessSet as ProcessSet,
    global_process_set as global_process_set,
)
from hvd_tf._core.reductions import (
    Adasum as Adasum,
    Average as Average,
    BitwiseAnd as BitwiseAnd,
    BitwiseOr as BitwiseOr,
    BitwiseXor as BitwiseXor,
    Max as Max,
    Min as Min,
    Product as Product,
    Sum as Sum,
)
from hvd_tf._core.timeline import start_timeline as start_timeline, stop_timeline as stop_timeline
