"""Stands in for mpirun. MPICH finds its peers by the PMI-1 text protocol, on a socket pair."""

import itertools
import os
import socket
import threading
from typing import Callable, Dict, Sequence

Meet = Callable[[Dict[str, str]], Dict[str, str]]


def serve(rank: int, host_sizes: Sequence[int], meet: Meet) -> None:
    """Call it before MPI starts. Each host's ranks must be consecutive."""
    ours, theirs = socket.socketpair()
    size = sum(host_sizes)
    os.environ.update(PMI_FD=str(theirs.detach()), PMI_RANK=str(rank), PMI_SIZE=str(size))
    known = {"PMI_process_mapping": _mapping(host_sizes)}
    threading.Thread(
        target=_answer, args=[ours, size, known, meet], name="hvd_tf PMI", daemon=True
    ).start()


def _mapping(host_sizes: Sequence[int]) -> str:
    """Blocks of (first host, number of hosts, ranks on each)."""
    blocks, first = [], 0
    for ranks, run in itertools.groupby(host_sizes):
        count = len(list(run))
        blocks.append(f"({first},{count},{ranks})")
        first += count
    return f"(vector,{','.join(blocks)})"


def _answer(connection: socket.socket, size: int, known: Dict[str, str], meet: Meet) -> None:
    replies = {
        "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
        "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0",
        "get_appnum": "appnum appnum=0 rc=0",
        "get_my_kvsname": "my_kvsname kvsname=hvd_tf rc=0",
        "get_universe_size": f"universe_size size={size} rc=0",
        "put": "put_result rc=0",
        "get": "get_result rc=-1 msg=key_not_found",
        "barrier_in": "barrier_out rc=0",
        "finalize": "finalize_ack rc=0",
    }
    unshared: Dict[str, str] = {}
    # Closing it makes MPI fail, where a request without a reply would make it wait.
    with connection, connection.makefile("r") as requests:
        for line in requests:
            fields = {k: v for k, _, v in (word.partition("=") for word in line.split())}
            command, key = fields.get("cmd"), fields.get("key", "")
            if command not in replies:  # abort, or spawning
                return
            reply = replies[command]
            if command == "put":
                known[key] = unshared[key] = fields["value"]
            elif command == "get" and key in known:
                reply = f"get_result rc=0 value={known[key]}"
            elif command == "barrier_in":
                known.update(meet(unshared))
                unshared = {}
            connection.sendall(f"cmd={reply}\n".encode())
