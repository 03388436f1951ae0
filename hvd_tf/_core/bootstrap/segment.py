"""The shared-memory file of a host."""

import contextlib
import os
import socket
import sys
import tempfile
from typing import Any, Iterator, Optional

from hvd_tf._core.bootstrap import mpi

_FOLDER = "/dev/shm"


@contextlib.contextmanager
def shared(host_comm: Any, size: int) -> Iterator[Optional[int]]:
    """A descriptor of zeroed memory that the host's ranks share, or None if they have none.

    The file is unlinked as soon as all have opened it, so a killed job leaves nothing behind.
    """
    if host_comm.size == 1:
        yield None
        return
    with contextlib.ExitStack() as descriptors:
        descriptor, problem = None, None
        with contextlib.ExitStack() as names:
            path = None
            if host_comm.rank == 0:
                try:
                    path = names.enter_context(_reserved_file(size))
                except OSError as error:
                    problem = str(error)
            path = mpi.gather(host_comm, path)[0]
            if path is not None:
                try:
                    descriptor = descriptors.enter_context(open(path, "r+b")).fileno()
                except OSError as error:
                    problem = str(error)
            problems = [problem for problem in mpi.gather(host_comm, problem) if problem]
        if problems and host_comm.rank == 0:
            print(
                f"hvd_tf: the ranks on {socket.gethostname()} cannot share {size / 2**20:.0f} MiB "
                f"in {_FOLDER} ({problems[0]}), so they will use MPI, which is slower. "
                "In Docker, raise --shm-size.",
                file=sys.stderr,
            )
        yield None if problems else descriptor


@contextlib.contextmanager
def _reserved_file(size: int) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix="hvd_tf-", dir=_FOLDER) as file:
        # Touching a page that was not reserved would be a SIGBUS on a full file system.
        os.posix_fallocate(file.fileno(), 0, size)
        yield file.name
