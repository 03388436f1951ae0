"""The launcher's end of one worker's supervisor."""

import base64
import contextlib
import json
import queue
import re
import subprocess
import threading
from typing import Any, Optional, Sequence

from hvd_tf._core.bootstrap.driver_link import HEARTBEAT_SECONDS, Message
from hvd_tf._elastic.worker import Process, Worker

_KILL_SECONDS = 1
_FRAME = re.compile(rb"@(driver|stdout|stderr|exit) ([\w+/=]*)\n")


class SupervisedProcess(Process):
    """``command`` starts the supervisor, and ``task`` is its first line."""

    def __init__(self, worker: Worker, command: Sequence[str], task: Message) -> None:
        self._worker, self._is_kept = worker, False
        self._outgoing: queue.SimpleQueue[Optional[Message]] = queue.SimpleQueue()
        self._process: Any = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        self.send(task)
        for target in self._read, self._write:
            threading.Thread(target=target, name=f"hvd_tf {worker}", daemon=True).start()

    def send(self, message: Message) -> None:
        self._outgoing.put(message)

    def signal(self, name: str) -> None:
        self.send({"kind": "signal", "name": name})

    def keep(self) -> None:
        """The supervisor, with its file, is to outlive the worker until ``release``."""
        self._is_kept = True

    def release(self) -> None:
        self._outgoing.put(None)

    def kill(self) -> None:
        self.signal("SIGKILL")
        timer = threading.Timer(_KILL_SECONDS, self._process.kill)
        timer.daemon = True
        timer.start()

    def _write(self) -> None:
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while True:
                try:
                    message = self._outgoing.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    message = {}
                if message is None:
                    return
                pipe.write((json.dumps(message) if message else "").encode() + b"\n")
                pipe.flush()

    def _read(self) -> None:
        worker, status = self._worker, None
        with self._process.stdout as pipe:
            for line in pipe:
                frame = _FRAME.fullmatch(line)
                if frame:
                    stream, data = frame[1].decode(), base64.b64decode(frame[2])
                else:  # from ssh or a login script
                    stream, data = "stderr", line.lstrip(b"\n")
                if stream == "exit":
                    status = int(data)
                    break
                if stream == "driver":
                    worker.feed(data)
                elif data:
                    worker.emit(worker, {"kind": "output", "stream": stream, "data": data})
        if not self._is_kept:
            self.release()
        worker.report_exit(status)
        self._process.wait()
