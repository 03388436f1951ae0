"""Each task's connection to the driver, for output and failures. Spark has no channel for those.

Messages are lines of JSON. The first is a token that only the tasks have. When the connection
closes, the task ends its rank.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
from typing import Any, Callable, List, NamedTuple

from hvd_tf._core import open_files

_GREETING_SECONDS = 30
_DRAIN_SECONDS = 1


class Invitation(NamedTuple):
    host: str
    port: int
    token: str


class Failure(NamedTuple):
    text: str
    doubt: int  # the higher, the likelier that it only followed another rank's failure


class Listener:
    """The driver's end. ``show`` takes a rank, the name of a stream, and a line."""

    def __init__(
        self, host: str, bound: str, size: int, show: Callable[[int, str, str], None]
    ) -> None:
        open_files.allow(size)
        family, kind, _, _, address = socket.getaddrinfo(
            bound.strip("[]"), 0, type=socket.SOCK_STREAM
        )[0]
        self._socket = socket.socket(family, kind)
        self._socket.bind(address)
        self._socket.listen(size)
        port = self._socket.getsockname()[1]
        self.invitation = Invitation(host.strip("[]"), port, secrets.token_hex(16))
        self.failures: List[Failure] = []
        self._is_mpi_starting = False
        self._absences: List[Failure] = []  # of the ranks that have returned without MPI
        self._show, self._showing = show, threading.Lock()
        self._connections: List[socket.socket] = []
        self._readers: List[threading.Thread] = []
        threading.Thread(target=self._accept, name="hvd_tf Spark", daemon=True).start()

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: Any) -> None:
        self._end_ranks()
        self._socket.close()

    def _end_ranks(self) -> None:
        for each in [self._socket, *self._connections]:
            with contextlib.suppress(OSError):  # it has closed already
                each.shutdown(socket.SHUT_RDWR)

    @property
    def connected(self) -> int:
        return len(self._connections)

    def drain(self) -> None:
        """Waits for the last messages, which may be slower than Spark's own."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for reader in self._readers:
            # A reader that is only slow to show what has come gets the time that it needs.
            while reader.is_alive() and (time.monotonic() < deadline or self._showing.locked()):
                reader.join(0.01)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # the socket has been shut down
            while True:
                connection = self._socket.accept()[0]
                threading.Thread(target=self._read, args=[connection], daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        greeting = self.invitation.token.encode() + b"\n"
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            connection.settimeout(_GREETING_SECONDS)
            if not secrets.compare_digest(lines.readline(len(greeting)), greeting):
                return
            connection.settimeout(None)
            self._connections.append(connection)
            self._readers.append(threading.current_thread())
            for line in lines:
                if line.endswith(b"\n"):  # else the task was killed while it wrote
                    self._take(*json.loads(line))

    def _take(self, kind: str, *fields: Any) -> None:
        if kind == "failure":
            return self.failures.append(Failure(*fields))
        if kind == "starts":
            self._is_mpi_starting = True
            return self._check_absences()
        if kind == "absent":
            self._absences.append(Failure(*fields))
            return self._check_absences()
        # A stream that is closed or full must not end the training.
        with self._showing, contextlib.suppress(OSError, ValueError):
            self._show(*fields)

    def _check_absences(self) -> None:
        """MPI's start would wait for an absent rank forever."""
        if self._is_mpi_starting and self._absences:
            self.failures.append(self._absences[0])
            self._end_ranks()


class Reporter:
    """A task's end."""

    def __init__(self, invitation: Invitation) -> None:
        host, port, token = invitation
        try:
            self._socket = socket.create_connection((host, port), _GREETING_SECONDS)
        except OSError as error:
            raise RuntimeError(
                f"A task on {socket.gethostname()} cannot reach hvd_tf.spark.run on the driver, at "
                f"{host}, port {port} ({error}). Either the call has ended, or a firewall is in "
                "the way."
            ) from None
        self._socket.settimeout(None)
        self._socket.sendall(token.encode() + b"\n")
        self._sending = threading.Lock()

    def show(self, rank: int, stream: str, text: str) -> None:
        self._send("output", rank, stream, text)

    def fail(self, failure: Failure) -> None:
        self._send("failure", *failure)

    def starts_mpi(self) -> None:
        self._send("starts")

    def stays_out(self, failure: Failure) -> None:
        """The rank has returned without starting MPI, which is a failure if another starts it."""
        self._send("absent", *failure)

    def wait_until_closed(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.recv(1)

    def close(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # wait_until_closed reports it
            self._socket.sendall(json.dumps(message).encode() + b"\n")
