"""Horovod's questions about what is available."""

from hvd_tf._core import gpu, job


def mpi_built() -> bool:
    """Always True: hvd_tf runs on MPI.

    Example:
        >>> assert hvd.mpi_built()
    """
    return True


def mpi_enabled() -> bool:
    """Whether a job is running, since every job runs on MPI.

    Example:
        >>> hvd.init()
        >>> assert hvd.mpi_enabled()
    """
    return job.is_initialized()


def mpi_threads_supported() -> bool:
    """True in any job, so a script may use mpi4py beside hvd_tf.

    Raises:
        ValueError: ``init`` has not been called.

    Example:
        >>> assert hvd.mpi_threads_supported()
    """
    job.current()  # init refuses an MPI without threads
    return True


def cuda_built() -> bool:
    """Whether this machine has a CUDA driver. One install serves machines with and without.

    Example:
        >>> device = "cuda" if hvd.cuda_built() else "cpu"
    """
    return gpu.cuda_version() > 0


def nccl_built() -> int:
    """The version code of the NCCL that GPU ops would use, or 0.

    Example:
        >>> has_bfloat16 = hvd.nccl_built() >= 21000
    """
    return gpu.nccl_version() if cuda_built() else 0


def gloo_built() -> bool:
    """Always False: hvd_tf does not use Gloo.

    Example:
        >>> assert not hvd.gloo_built()
    """
    return False


def gloo_enabled() -> bool:
    """Always False: hvd_tf does not use Gloo.

    Example:
        >>> assert not hvd.gloo_enabled()
    """
    return False


def rocm_built() -> bool:
    """Always False: hvd_tf does not use ROCm.

    Example:
        >>> assert not hvd.rocm_built()
    """
    return False


def ddl_built() -> bool:
    """Always False: hvd_tf does not use IBM's DDL.

    Example:
        >>> assert not hvd.ddl_built()
    """
    return False


def ccl_built() -> bool:
    """Always False: hvd_tf does not use Intel's oneCCL.

    Example:
        >>> assert not hvd.ccl_built()
    """
    return False
