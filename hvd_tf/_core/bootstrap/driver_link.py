"""An elastic worker's connection to the driver, which holds the job's membership.

Messages are lines of JSON on two pipes, so nothing listens on a port. ``_elastic/driver.py`` lists
them.
"""

import functools
import json
import os
import queue
import threading
from typing import Any, Dict

from hvd_tf._core.binding import library

Message = Dict[str, Any]

# The paths of the two pipes. A descriptor would not get through every wrapper script.
VARIABLE = "_HVD_TF_DRIVER"
HEARTBEAT = b"\0"  # JSON holds no such byte, so it may come in the middle of a message
HEARTBEAT_SECONDS = 0.5


def exists() -> bool:
    """Whether a driver has started this process, and not a launcher of MPI's."""
    return VARIABLE in os.environ or connect.cache_info().currsize > 0


class DriverLink:
    def __init__(self, incoming: str, outgoing: str) -> None:
        self.has_update = False  # whether the driver wants a reset, to add or remove workers
        self._incoming, self._outgoing = open(incoming, "rb"), open(outgoing, "wb")  # noqa: SIM115
        self._replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._lock = threading.Lock()
        library.engine().hvdtf_send_heartbeats(self._outgoing.fileno(), HEARTBEAT_SECONDS)
        threading.Thread(target=self._listen, name="hvd_tf driver link", daemon=True).start()

    def tell(self, kind: str, **fields: Any) -> None:
        with self._lock:
            self._outgoing.write(json.dumps(dict(fields, kind=kind)).encode() + b"\n")
            self._outgoing.flush()

    def ask(self, kind: str, **fields: Any) -> Message:
        self.tell(kind, **fields)
        return self._replies.get()

    def _listen(self) -> None:
        # Not through the file's buffer: at exit, Python would wait for this thread's lock on it.
        unread = b""
        for data in iter(lambda: os.read(self._incoming.fileno(), 1 << 16), b""):
            *lines, unread = (unread + data).split(b"\n")
            for message in map(json.loads, lines):
                self._handle(message)
        os._exit(1)  # the driver has died

    def _handle(self, message: Message) -> None:
        if message["kind"] == "fail":
            library.engine().hvdtf_fail(message["reason"].encode(errors="replace"))
        elif message["kind"] == "update":
            self.has_update = True
        else:
            self.has_update &= message["kind"] != "assign"
            self._replies.put(message)


@functools.lru_cache(maxsize=None)
def connect() -> DriverLink:
    """The variable is taken away, so that a child process cannot speak for this worker."""
    return DriverLink(*os.environ.pop(VARIABLE).split())
