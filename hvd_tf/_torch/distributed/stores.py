"""Stores for a job that mpirun formed, which needs none until a group runs on another back end."""

import datetime
import socket
from typing import Any, NoReturn, Sequence

import torch.distributed as dist

from hvd_tf._core import job, objects
from hvd_tf._core.bootstrap import registry


class _NoStore(dist.Store):
    """A caller would otherwise wait for keys that no other process can set."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "Under MPI, the default group has no store. To get one, give init_process_group an "
            'init_method="tcp://HOST:PORT", a rank and a world_size.'
        )

    set = get = add = wait = check = compare_set = _refuse  # type: ignore[assignment]


NO_STORE = _NoStore()  # PyTorch keeps no reference to its Python side


def among(ranks: Sequence[int], timeout: datetime.timedelta) -> dist.Store:
    """A store that the lowest of these ranks serves, on a free port. All of them call it."""
    members, topology = registry.among_members(list(ranks)), job.current()
    server = members.ranks[0]
    is_one_host = len({topology.leaders[rank] for rank in ranks}) == 1
    host = "127.0.0.1" if is_one_host else topology.hostnames[server]
    store, port = None, 0
    if job.rank() == server:
        listener = socket.create_server((host if is_one_host else "", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
        )
    port = objects.broadcast_object(port, server, name="<store's port>", process_set=members)
    return store or dist.TCPStore(host, port, timeout=timeout)
