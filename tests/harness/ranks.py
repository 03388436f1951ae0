"""Runs many test functions in one job, since importing TensorFlow costs seconds.

    @on(1, 2, "2+1")
    def test_sum():
        ...  # runs on every rank, after hvd.init()

Further parameters must be JSON values. A `tmp_path` argument is one folder for all ranks.
"""

import contextlib
import importlib
import json
import os
import select
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path

import pytest

from harness.launch import Launch

EVERYWHERE = (1, 2, 3, 4, "2+1")
TIMEOUT = 240


def on(*layouts):
    return pytest.mark.on(*layouts)


class Ranks:
    """A job that waits for test functions to run."""

    def __init__(self, layout, env, **options):
        with contextlib.ExitStack() as stack:
            address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address)
            server.listen(64)
            arguments = ["-m", __name__, address]
            self.job = stack.enter_context(Launch(layout, arguments, env=env, **options))
            self._deadline = time.monotonic() + TIMEOUT
            self._streams = []
            while len(self._streams) < self.job.size:
                self._wait_for_any([server])
                self._streams.append(stack.enter_context(Connection(server.accept()[0].detach())))
            self._cleanup = stack.pop_all()

    def _wait_for_any(self, sources):
        while True:
            ready = select.select(sources, [], [], 0.2)[0]
            if ready:
                return ready
            if self.job.process.poll() is not None or time.monotonic() > self._deadline:
                pytest.fail(f"the job ended or timed out:\n{self.job.output[-8000:]}", False)

    def call(self, function, arguments):
        self._deadline = time.monotonic() + TIMEOUT
        already_printed = len(self.job.output)
        for stream in self._streams:
            call = [function.__module__, function.__name__, arguments]
            stream.send_bytes(json.dumps(call, default=str).encode())
        waiting = list(self._streams)
        while waiting:
            for stream in self._wait_for_any(waiting):
                waiting.remove(stream)
                failure = json.loads(next(_messages(stream), '"a rank died"'))
                if failure:
                    pytest.fail(f"{failure}\n{self.job.output[already_printed:][-8000:]}", False)

    def close(self, cleanly):
        with self._cleanup:
            if cleanly:
                for stream in self._streams:
                    stream.close()
                assert self.job.wait() == 0, self.job.output[-8000:]


def _messages(stream):
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            yield stream.recv_bytes()


def forget_graph():
    """Every run of Keras 1.15's session takes longer as its one graph grows."""
    tf = sys.modules.get("tensorflow")
    if tf and tf.__version__ < "2" and not tf.executing_eagerly():
        tf.keras.backend.clear_session()


def _serve(address):
    import hvd_tf as hvd

    hvd.init(process_sets="dynamic")
    with Client(address) as stream:
        for message in _messages(stream):
            module, name, arguments = json.loads(message)
            if "tmp_path" in arguments:
                arguments["tmp_path"] = Path(arguments["tmp_path"])
            failure = None
            try:
                getattr(importlib.import_module(module), name)(**arguments)
                forget_graph()
            except BaseException:
                failure = f"on rank {hvd.rank()}:\n{traceback.format_exc()}"
            stream.send_bytes(json.dumps(failure).encode())


if __name__ == "__main__":
    _serve(sys.argv[1])
