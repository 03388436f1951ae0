"""The program that each rank runs under Spark. Its task gives it a private folder."""

import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from hvd_tf._core.bootstrap import mpi
from hvd_tf._core.errors import HorovodInternalError

CALL, RESULT, ERROR = "call", "result", "error"


def _main(folder: Path) -> None:
    try:
        mpi.require_startable_from_store()
        function, args, kwargs = pickle.loads((folder / CALL).read_bytes())
        (folder / RESULT).write_bytes(cloudpickle.dumps(function(*args, **kwargs)))
    except Exception as error:
        follows_a_peer = isinstance(error, HorovodInternalError)
        (folder / ERROR).write_text(json.dumps([traceback.format_exc(), follows_a_peer]))
        sys.stdout.flush()
        os._exit(1)  # Spark ends the others, and the driver shows the traceback


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
