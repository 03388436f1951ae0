"""Horovod's questions about what is available."""

from hvd_tf._core import gpu, job


def mpi_built() -> bool:
    return True


def mpi_enabled() -> bool:
    return job.is_initialized()


def mpi_threads_supported() -> bool:
    job.current()  # init refuses an MPI without threads
    return True


def cuda_built() -> bool:
    """Whether this machine has a CUDA driver. One install serves machines with and without."""
    return gpu.cuda_version() > 0


def nccl_built() -> int:
    """The version code of the NCCL that GPU ops would use, or 0."""
    return gpu.nccl_version() if cuda_built() else 0


def _never() -> bool:
    return False


gloo_built = gloo_enabled = rocm_built = ddl_built = ccl_built = _never
