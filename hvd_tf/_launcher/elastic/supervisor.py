"""Runs one elastic worker on its host, and relays for it on standard input and output.

It is run by its path and imports nothing of ours, so that it starts at once. Each line that it
reads is JSON: first the program, then signals and messages for the worker. Each line that it writes
is a stream's name and its bytes in base64. If its input ends or falls silent, it kills the worker.

For restarts it holds a file without a name, for the worker's state, and stays until its input ends.
"""

import base64
import contextlib
import ctypes
import json
import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any, Callable, Dict, Iterator

_PR_SET_PDEATHSIG = 1
_UNFINISHED_LINE_SECONDS = 0.2
_lock = threading.Lock()


def _emit(stream: str, data: bytes) -> None:
    with _lock, contextlib.suppress(OSError):  # the end of the input follows
        sys.stdout.buffer.write(b"\n@" + stream.encode() + b" " + base64.b64encode(data) + b"\n")
        sys.stdout.buffer.flush()


def _in_background(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _lines_of_input(silence: Dict[str, float]) -> Iterator[bytes]:
    unread = b""
    while select.select([0], [], [], silence.get("seconds"))[0]:
        data = os.read(0, 1 << 16)
        if not data:
            return
        *lines, unread = (unread + data).split(b"\n")
        yield from lines


def _relay_output(stream: str, descriptor: int) -> None:
    """Holds an unfinished line back for a moment, so that the workers' lines do not mix."""
    held = b""
    while True:
        is_readable = select.select(
            [descriptor], [], [], _UNFINISHED_LINE_SECONDS if held else None
        )[0]
        data = os.read(descriptor, 1 << 16) if is_readable else b""
        held += data
        end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1 if data else len(held)
        if end:
            _emit(stream, held[:end])
        held = held[end:]
        if is_readable and not data:
            return


def _relay_messages(descriptor: int, own_copy: int, seconds: float) -> None:
    """Before the worker connects, and after it has left, the heartbeats are the supervisor's."""
    while not select.select([descriptor], [], [], seconds)[0]:
        _emit("driver", b"")
    os.close(own_copy)
    last = b""
    for data in iter(lambda: os.read(descriptor, 1 << 16), b""):
        _emit("driver", data)
        last = (last + data.replace(b"\0", b""))[-64:]
    while last.endswith(b'"leave"}\n') and not threading.Event().wait(seconds):
        _emit("driver", b"")


def _write_messages(descriptor: int, messages: "queue.SimpleQueue[bytes]") -> None:
    """In a thread of its own, since a frozen worker reads nothing."""
    with open(descriptor, "wb") as pipe:
        while True:
            pipe.write(messages.get() + b"\n")
            pipe.flush()


def _obey(lines: Iterator[bytes], descriptor: int, send_signal: Callable[[int], None]) -> None:
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    _in_background(_write_messages, descriptor, messages)
    for line in filter(None, lines):
        message = json.loads(line)
        if message["kind"] == "signal":
            send_signal(getattr(signal, message["name"]))
        else:
            messages.put(line)
    send_signal(signal.SIGKILL)


def _main() -> None:
    silence: Dict[str, float] = {}
    lines = _lines_of_input(silence)
    task = json.loads(next(lines))
    silence["seconds"] = task["silence"]
    to_worker, from_worker = os.pipe(), os.pipe()
    pipes = " ".join(f"/proc/{os.getpid()}/fd/{end}" for end in (to_worker[0], from_worker[1]))
    env = {**os.environ, **task["env"], task["variable"]: pipes}
    if task["file_variable"]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        env[task["file_variable"]] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    prctl = ctypes.CDLL(None).prctl
    try:
        worker: Any = subprocess.Popen(
            task["program"],
            env=env,
            cwd=task["folder"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        _emit("stderr", f"{error}\n".encode())
        return _emit("exit", b"127")

    has_ended = threading.Event()  # after which another process may get the worker's id

    def send_signal(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if not has_ended.is_set():
                os.killpg(worker.pid, number)

    obeying = _in_background(_obey, lines, to_worker[1], send_signal)
    relays = [
        _in_background(_relay_output, "stdout", worker.stdout.fileno()),
        _in_background(_relay_output, "stderr", worker.stderr.fileno()),
    ]
    _in_background(_relay_messages, *from_worker, task["heartbeat"])
    status = worker.wait()
    send_signal(signal.SIGKILL)  # whatever the worker has left behind
    has_ended.set()
    for relay in relays:
        relay.join(_UNFINISHED_LINE_SECONDS)
    _emit("exit", str(status).encode())
    if task["file_variable"]:
        obeying.join()


if __name__ == "__main__":
    _main()
    os._exit(0)  # the threads may hold the output's lock
