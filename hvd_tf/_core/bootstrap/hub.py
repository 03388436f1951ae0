"""Does for ranks without mpirun what mpirun would: swapping entries, and noticing a death.

Each rank keeps a TCP connection to a thread of rank 0. When one
connection closes, that thread tells the other ranks whose it was.
"""

import contextlib
import json
import os
import queue
import secrets
import selectors
import socket
import struct
import threading
import time
import zlib
from typing import Callable, Dict, List, Optional, Sequence

from hvd_tf._core import open_files

_BARRIER, _LAST_BARRIER, _LOST, _WELCOME = b"b", b"x", b"l", b"w"
_RANK = _LENGTH = struct.Struct("!I")
_GREETING_SECONDS = 5
_KEEPALIVE_SECONDS = 60
_RETRY_SECONDS = 0.05


def _keep(connection: socket.socket) -> None:
    """Prepares a connection to stay open, and silent, for the whole job."""
    connection.settimeout(None)
    # Firewalls forget idle connections.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    # A forked child, such as a data loader's, would keep a dead rank's connection open.
    os.register_at_fork(after_in_child=connection.close)


def _read(connection: socket.socket, size: int) -> bytes:
    """Fewer bytes mean that the other end is gone."""
    data = bytearray()
    with contextlib.suppress(OSError):
        while len(data) < size:
            piece = connection.recv(size - len(data))
            if not piece:
                break
            data += piece
    return bytes(data)


def _pack(entries: Dict[str, str]) -> bytes:
    """Rank 0 sends all hosts' addresses to every rank. They are much alike, and compress well."""
    body = zlib.compress(json.dumps(entries).encode())
    return _LENGTH.pack(len(body)) + body


def _read_entries(connection: socket.socket) -> Optional[Dict[str, str]]:
    """None means that the other end is gone."""
    with contextlib.suppress(struct.error, zlib.error):
        (size,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
        return json.loads(zlib.decompress(_read(connection, size)))
    return None


class Hub:
    """Rank 0's side. It listens only until every rank has connected."""

    def __init__(self, size: int) -> None:
        open_files.allow(size)
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        self._listener = socket.create_server(
            ("", 0), family=family, backlog=size, dualstack_ipv6=family == socket.AF_INET6
        )
        self._size, self._token = size, secrets.token_hex(16)
        self._connections: Dict[int, socket.socket] = {}
        port = self._listener.getsockname()[1]
        self.invitation = json.dumps([socket.gethostname(), port, self._token])
        threading.Thread(target=self._serve, name="hvd_tf hub", daemon=True).start()

    def missing_ranks(self) -> List[int]:
        return [rank for rank in range(self._size) if rank not in self._connections]

    def _serve(self) -> None:
        with self._listener:
            while len(self._connections) < self._size:
                self._admit(self._listener.accept()[0])
        with selectors.DefaultSelector() as selector:
            for rank, connection in self._connections.items():
                selector.register(connection, selectors.EVENT_READ, rank)
            arrivals = 0
            everyones: Dict[str, str] = {}
            while True:
                for key, _ in selector.select():
                    message = _read(self._connections[key.data], 1)
                    entries = _read_entries(self._connections[key.data])
                    if entries is None:
                        return self._tell_all(_LOST + _RANK.pack(key.data))
                    arrivals += 1
                    everyones.update(entries)
                    if arrivals == self._size:
                        self._tell_all(message + _pack(everyones))
                        arrivals, everyones = 0, {}

    def _admit(self, connection: socket.socket) -> None:
        connection.settimeout(_GREETING_SECONDS)
        greeting = _read(connection, _RANK.size + len(self._token))
        if secrets.compare_digest(greeting[_RANK.size :], self._token.encode()):
            (rank,) = _RANK.unpack_from(greeting)
            if rank in range(self._size) and rank not in self._connections:
                _keep(connection)
                self._connections[rank] = connection
                with contextlib.suppress(OSError):  # noticed when it is next read
                    connection.sendall(_WELCOME)
                return
        connection.close()

    def _tell_all(self, message: bytes) -> None:
        for rank in reversed(range(self._size)):  # rank 0 may exit as soon as it has heard
            with contextlib.suppress(OSError):
                self._connections[rank].sendall(message)


class Link:
    """One rank's connection. ``on_loss`` gets the rank that has died, on another thread."""

    def __init__(self, connection: socket.socket, on_loss: Callable[[int], None]) -> None:
        self._connection, self._on_loss = connection, on_loss
        self._releases: queue.SimpleQueue[Optional[Dict[str, str]]] = queue.SimpleQueue()
        _keep(connection)
        threading.Thread(target=self._listen, name="hvd_tf link", daemon=True).start()

    def exchange(
        self, entries: Dict[str, str], is_last: bool = False, seconds: Optional[float] = None
    ) -> Optional[Dict[str, str]]:
        """A barrier that gives all ranks' entries, or None if a rank is lost or late.

        After the last one, ranks may go without notice.
        """
        with contextlib.suppress(OSError):  # the listening thread reports it
            self._connection.sendall((_LAST_BARRIER if is_last else _BARRIER) + _pack(entries))
        try:
            everyones = self._releases.get(timeout=seconds)
        except queue.Empty:
            return None
        if everyones is None:
            self._releases.put(None)  # for later barriers
        return everyones

    def _listen(self) -> None:
        is_over = False
        while True:
            message = _read(self._connection, 1)
            is_release = message in (_BARRIER, _LAST_BARRIER)
            everyones = _read_entries(self._connection) if is_release else None
            if everyones is None:
                break
            is_over |= message == _LAST_BARRIER
            self._releases.put(everyones)
        lost = _read(self._connection, _RANK.size)
        self._releases.put(None)
        if not is_over:
            self._on_loss(_RANK.unpack(lost)[0] if len(lost) == _RANK.size else 0)


def connect(
    rank: int,
    invitation: Callable[[], str],
    addresses: Sequence[str],
    seconds: float,
    on_loss: Callable[[int], None],
) -> Link:
    """Tries ``addresses``, then rank 0's host name.

    It asks for the invitation again and again, since a store may still hold an earlier attempt's.
    """
    deadline = time.monotonic() + seconds
    while True:
        host, port, token = json.loads(invitation())
        hosts = ["127.0.0.1"] if host == socket.gethostname() else []
        for address in dict.fromkeys([*hosts, *addresses, host]):
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                connection = socket.create_connection((address, port), _GREETING_SECONDS)
                cleanup.enter_context(connection).sendall(_RANK.pack(rank) + token.encode())
                connection.settimeout(max(deadline - time.monotonic(), _GREETING_SECONDS))
                if _read(connection, 1) == _WELCOME:
                    cleanup.pop_all()
                    return Link(connection, on_loss)
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Rank {rank} could not join rank 0 on {host}, port {port}, in {seconds:g} s. The "
                "hosts must be able to reach each other, and no two processes may have one rank."
            )
        time.sleep(_RETRY_SECONDS)
