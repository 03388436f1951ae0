"""The program that each rank runs under Spark.

Its arguments are the descriptors of three files: for the call, the result and an error.
"""

import json
import os
import pickle
import sys
import traceback
from typing import IO

import cloudpickle

from hvd_tf._core.bootstrap import mpi
from hvd_tf._core.errors import HorovodInternalError


def _main(call: IO[bytes], result: IO[bytes], error: IO[bytes]) -> None:
    try:
        mpi.require_startable_from_store()
        with call:
            function, args, kwargs = pickle.load(call)
        with result:
            result.write(cloudpickle.dumps(function(*args, **kwargs)))
    except Exception as cause:
        follows_a_peer = isinstance(cause, HorovodInternalError)
        with error:
            error.write(json.dumps([traceback.format_exc(), follows_a_peer]).encode())
        sys.stdout.flush()
        os._exit(1)  # Spark ends the others, and the driver shows the traceback


if __name__ == "__main__":
    _main(*(os.fdopen(int(descriptor), "r+b") for descriptor in sys.argv[1:]))
