"""A PMI-1 server over a ``Store``. MPICH asks it for its peers, as it would ask mpirun."""

import atexit
import itertools
import os
import socket
import threading
from typing import Dict, List, Optional, Sequence

from hvd_tf._core.bootstrap.store import Store

_MAPPING_KEY = "PMI_process_mapping"
_LONGEST_VALUE = 1024
_FINALIZE_REPLY = "finalize_ack rc=0"


class Server:
    """Answers this process's MPI library on a socket pair, so no port is opened.

    Making one is a collective. Ranks that give the same ``host`` share memory.
    """

    def __init__(self, store: Store, rank: int, size: int, host: str) -> None:
        self._store, self._size = store, size
        self._known = {_MAPPING_KEY: _exchange_mapping(store, rank, size, host)}
        ours, theirs = socket.socketpair()
        os.environ.update(PMI_FD=str(theirs.detach()), PMI_RANK=str(rank), PMI_SIZE=str(size))
        threading.Thread(target=self._serve, args=[ours], name="hvd_tf PMI", daemon=True).start()
        atexit.register(_acknowledge_exit, ours, os.getpid())

    def _serve(self, connection: socket.socket) -> None:
        # Closing the socket makes MPI fail, where a request without a reply would make it wait.
        with connection, connection.makefile("r") as requests:
            for line in requests:
                fields = {k: v for k, _, v in (word.partition("=") for word in line.split())}
                reply = self._reply(fields)
                if reply is None:
                    return
                connection.sendall(f"cmd={reply}\n".encode())

    def _reply(self, request: Dict[str, str]) -> Optional[str]:
        """None for a request to abort, or to spawn processes."""
        command, key = request.get("cmd", ""), request.get("key", "")
        if command == "put":
            self._known[key] = request["value"]
            self._store.set(f"pmi/{key}", request["value"])
            return "put_result rc=0"
        if command == "get":
            value = self._known.get(key) or self._store.get(f"pmi/{key}")
            return f"get_result {'rc=-1 msg=not_found' if value is None else f'rc=0 value={value}'}"
        if command == "barrier_in":
            self._store.barrier()
            return "barrier_out rc=0"
        return {
            "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": f"maxes kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE} rc=0",
            "get_appnum": "appnum appnum=0 rc=0",
            "get_my_kvsname": "my_kvsname kvsname=hvd_tf rc=0",
            "get_universe_size": f"universe_size size={self._size} rc=0",
            "finalize": _FINALIZE_REPLY,
        }.get(command)


def _acknowledge_exit(connection: socket.socket, pid: int) -> None:
    """MPICH's last request comes from a C exit handler, when Python's threads have stopped.

    It would wait for ever, so we send the reply ahead.
    """
    if os.getpid() == pid and connection.fileno() >= 0:
        connection.sendall(f"cmd={_FINALIZE_REPLY}\n".encode())


def _exchange_mapping(store: Store, rank: int, size: int, host: str) -> str:
    """Only rank 0 reads every host, or the store's load would grow with the size squared."""
    store.set(f"host/{rank}", host)
    store.barrier()
    if rank == 0:
        store.set("mapping", process_mapping([str(store.get(f"host/{r}")) for r in range(size)]))
    store.barrier()
    mapping = str(store.get("mapping"))
    if len(mapping) >= _LONGEST_VALUE:
        raise ValueError(
            f"The places of these {size} ranks are too irregular to describe to MPI. "
            "Give each host's ranks consecutive numbers."
        )
    return mapping


def process_mapping(hosts: Sequence[str]) -> str:
    """PMI's description of each rank's host: blocks of (first host, hosts, ranks on each)."""
    numbers: Dict[str, int] = {}
    blocks: List[List[int]] = []
    for host, run in itertools.groupby(hosts):
        number, ranks = numbers.setdefault(host, len(numbers)), len(list(run))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (number, ranks):
            blocks[-1][1] += 1
        else:
            blocks.append([number, 1, ranks])
    return "(vector," + ",".join("({},{},{})".format(*block) for block in blocks) + ")"
