"""A PMI-1 server over a ``Store``. MPICH asks it for its peers, as it would ask mpirun."""

import atexit
import itertools
import os
import socket
import threading
from typing import Callable, Dict, List, Optional, Sequence

from hvd_tf._core.bootstrap.store import Store

_MAPPING_KEY = "PMI_process_mapping"
_LONGEST_VALUE = 1024
_FINALIZE_REPLY = "finalize_ack rc=0"


class Server:
    """Answers one rank's MPI library on a socket pair, so no port is opened.

    ``hosts`` names each rank's host. Ranks with the same one share memory.
    """

    def __init__(self, store: Store, rank: int, hosts: Sequence[str]) -> None:
        self._store, self._size = store, len(hosts)
        self._known = {_MAPPING_KEY: process_mapping(hosts)}
        self._unsent: Dict[str, str] = {}
        self.is_in_use = False  # whether the library has begun to start
        if len(self._known[_MAPPING_KEY]) >= _LONGEST_VALUE:
            raise ValueError(
                f"The places of these {len(hosts)} ranks are too irregular to describe to MPI. "
                "Give each host's ranks consecutive numbers."
            )
        self._connection, theirs = socket.socketpair()
        self.descriptor = theirs.detach()  # the library's end
        self.variables = dict(
            PMI_FD=str(self.descriptor), PMI_RANK=str(rank), PMI_SIZE=str(len(hosts))
        )

    def serve_this_process(self) -> None:
        os.environ.update(self.variables)
        threading.Thread(target=self.serve, name="hvd_tf PMI", daemon=True).start()
        atexit.register(_acknowledge_exit, self._connection, os.getpid())

    def serve(self, on_first_use: Callable[[], None] = lambda: None) -> None:
        """Returns when the library has closed its end, or has asked to abort."""
        connection = self._connection
        # Closing the socket makes MPI fail, where a request without a reply would make it wait.
        with connection, connection.makefile("r") as requests:
            for line in requests:
                if not self.is_in_use:
                    self.is_in_use = True
                    on_first_use()
                fields = {k: v for k, _, v in (word.partition("=") for word in line.split())}
                reply = self._reply(fields)
                if reply is None:
                    return
                connection.sendall(f"cmd={reply}\n".encode())

    def _reply(self, request: Dict[str, str]) -> Optional[str]:
        """None for a request to abort, or to spawn processes."""
        command, key = request.get("cmd", ""), request.get("key", "")
        if command == "put":
            self._known[key] = self._unsent[key] = request["value"]
            return "put_result rc=0"
        if command == "get":
            value = self._known.get(key)
            return f"get_result {'rc=-1 msg=not_found' if value is None else f'rc=0 value={value}'}"
        if command == "barrier_in":
            self._known.update(self._store.exchange(self._unsent))
            self._unsent = {}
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


def exchange_hosts(store: Store, rank: int, size: int, host: str) -> List[str]:
    """A collective that gives each rank's host."""
    hosts = store.exchange({str(rank): host})
    return [hosts[str(each)] for each in range(size)]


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
