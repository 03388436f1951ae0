"""The shared-memory file of a host."""

import contextlib
import os
import socket
import sys
import tempfile
from typing import Iterator, Optional

from hvd_tf._core.bootstrap.communicator import Communicator

_FOLDER = "/dev/shm"


@contextlib.contextmanager
def shared(host_comm: Communicator, size: int) -> Iterator[Optional[int]]:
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
                    path = names.enter_context(_reserved_file(size, host_comm.slot is None))
                except OSError as error:
                    problem = str(error)
            path = host_comm.gather(path)[0]
            if path is not None:
                try:
                    descriptor = descriptors.enter_context(open(path, "r+b")).fileno()
                except OSError as error:
                    problem = str(error)
            problems = [problem for problem in host_comm.gather(problem) if problem]
        if problems and host_comm.rank == 0:
            print(
                f"hvd_tf: the ranks on {socket.gethostname()} cannot share {size / 2**20:.0f} MiB "
                f"in {_FOLDER} ({problems[0]}), so they will use MPI, which is slower. "
                "In Docker, raise --shm-size.",
                file=sys.stderr,
            )
        yield None if problems else descriptor


@contextlib.contextmanager
def _reserved_file(size: int, has_name: bool) -> Iterator[str]:
    """A name reaches ranks in other containers too, but would outlast an elastic worker's death."""
    make = tempfile.NamedTemporaryFile if has_name else tempfile.TemporaryFile
    with make(prefix="hvd_tf-", dir=_FOLDER) as file:
        # Touching a page that was not reserved would be a SIGBUS on a full file system.
        os.posix_fallocate(file.fileno(), 0, size)
        yield file.name if has_name else f"/proc/{os.getpid()}/fd/{file.fileno()}"
