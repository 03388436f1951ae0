"""Horovod's questions about what is available."""

from hvd_tf._core import job


def mpi_built() -> bool:
    return True


def mpi_enabled() -> bool:
    return job.is_initialized()


def mpi_threads_supported() -> bool:
    job.current()  # init refuses an MPI without threads
    return True


def cuda_built() -> bool:
    return False


def nccl_built() -> int:
    return 0


def _never() -> bool:
    return False


gloo_built = gloo_enabled = rocm_built = ddl_built = ccl_built = _never
