"""The program that each rank of ``hvd_tf.run`` runs."""

import base64
import os
import pickle
import sys
import traceback
from typing import Any

import cloudpickle
import numpy as np

from hvd_tf._core.bootstrap import mpi
from hvd_tf._launcher.wrapper import MARK

# Hydra gives up on input that a rank does not read at once, so we ask for one pipeful at a time.
PIECE_BYTES = 32 << 10
# In base64, such a part fits into one atomic write, which another thread's output cannot split.
_PART_BYTES = 3000


def _write_message(kind: str, body: bytes = b"") -> None:
    os.write(2, f"{os.environ[MARK]} {kind} ".encode() + base64.b64encode(body) + b"\n")


def _send(kind: str, message: bytes) -> None:
    for start in range(0, len(message), _PART_BYTES):
        _write_message("part", message[start : start + _PART_BYTES])
    _write_message(kind)


def _read_task() -> bytearray:
    _write_message("more")
    size, task = int.from_bytes(sys.stdin.buffer.read(8), "big"), bytearray()
    task += sys.stdin.buffer.read(min(size, PIECE_BYTES - 8))
    while len(task) < size:
        _write_message("more")
        task += sys.stdin.buffer.read(min(size - len(task), PIECE_BYTES))
    return task


def _receive_task() -> Any:
    """Only rank 0 has the launcher's input, so it broadcasts the task to the others."""
    world = mpi.start().COMM_WORLD
    task = _read_task() if world.rank == 0 else bytearray()
    size = np.array([len(task)])
    world.Bcast(size)
    task = task or bytearray(int(size[0]))
    for start in range(0, len(task), 1 << 30):
        world.Bcast(memoryview(task)[start : start + (1 << 30)])
    return unpack(task)


def unpack(task: Any) -> Any:
    """The function and its arguments."""
    paths, pickled = pickle.loads(task)
    sys.path[:0] = [path for path in paths if path not in sys.path]
    return pickle.loads(pickled)


def _main() -> None:
    try:
        function, args, kwargs = _receive_task()
        result = cloudpickle.dumps(function(*args, **kwargs))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:  # the caller then raises a RuntimeError with the traceback's text
            pickled = b""
        _send("raised", pickle.dumps((trace, pickled), 4))
        sys.stdout.flush()
        os._exit(1)  # the launcher ends the others, and the caller shows the traceback
    _send("returned", result)


if __name__ == "__main__":
    _main()
