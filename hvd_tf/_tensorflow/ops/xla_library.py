"""Builds and loads the library of the custom call, when a compiled function first needs it."""

import ctypes
import functools
import re
import warnings
from pathlib import Path
from typing import Any, Optional

from hvd_tf._core import heap
from hvd_tf._core.binding import library as engine
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import build

_STATUS = re.compile(r"\[hvd_tf status (\d+)\] ")
# As to_status in shim/compat.h.
_ERRORS = {
    engine.INVALID: tf.errors.InvalidArgumentError,
    engine.MISMATCH: tf.errors.FailedPreconditionError,
    engine.NOT_RUNNING: tf.errors.FailedPreconditionError,
    engine.CANCELLED: tf.errors.CancelledError,
    engine.EXHAUSTED: tf.errors.ResourceExhaustedError,
}


@functools.lru_cache(maxsize=None)
def load() -> Optional[ctypes.CDLL]:
    """The library, or None after one warning that says why there is none."""
    engine.engine()  # it links to the engine
    try:
        source = Path(__file__).parents[1] / "xla" / "custom_call.cc"
        loaded = ctypes.CDLL(build.built(source, "XLA calls", compat.prepare_xla()))
    except (RuntimeError, OSError, ImportError) as error:
        warnings.warn(f"Functions with collectives will run without XLA. {error}", stacklevel=2)
        return None
    compat.wrap_runs(_with_usual_errors)
    # XLA allocates results afresh in each run, and their page faults would cost as much as the sum.
    heap.keep_freed_memory()
    return loaded


def is_available() -> bool:
    return compat.CAN_REDEFINE_FUNCTIONS and load() is not None


def is_compiling() -> bool:
    """Whether XLA will compile a collective that is built now."""
    is_asked = not tf.executing_eagerly() and compat.is_compiled_by_xla(v1.get_default_graph())
    return is_asked and is_available()


def _with_usual_errors(method: Any) -> Any:
    """XLA reports any failure of a custom call as internal, so the message carries the status."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except tf.errors.InternalError as error:
            found = _STATUS.search(error.message)
            if not found:
                raise
            usual = _ERRORS.get(int(found.group(1)), tf.errors.UnknownError)
            raise usual(error.node_def, error.op, _STATUS.sub("", error.message)) from None

    return run
