"""The engine's C interface, mirrored from ``_engine/hvdtf.h``."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, Dict, Optional, Tuple

OK, INVALID, MISMATCH, NOT_RUNNING, ENDED, CANCELLED, EXHAUSTED = range(7)
ALLREDUCE, BROADCAST, ALLGATHER, ALLTOALL, REDUCESCATTER, BARRIER, JOIN = range(7)
REDUCE_SHARES, GATHER_SHARES, SHARE_MEMORY, SEND, RECV = range(7, 12)
ANY_SOURCE = -1

Allocator = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int64, c_int64, POINTER(c_void_p))


class Tensor(ctypes.Structure):
    _fields_ = [
        ("dtype", c_int32),
        ("ndim", c_int32),
        ("shape", POINTER(c_int64)),
        ("bytes", c_size_t),
        ("input", c_void_p),
        ("output", c_void_p),
    ]


class Request(ctypes.Structure):
    _fields_ = [
        ("key", c_char_p),
        ("key_bytes", c_size_t),
        ("origin", c_char_p),
        ("kind", c_int32),
        ("process_set", c_int32),
        ("reduction", c_int32),
        ("root", c_int32),
        ("wire", c_int32),
        ("prescale", c_double),
        ("postscale", c_double),
        ("on_gpu", c_int32),
        ("ends_on_stream", c_int32),
        ("stream", c_void_p),
        ("finished", c_void_p),
        ("tensors", POINTER(Tensor)),
        ("tensor_count", c_size_t),
        ("labels", POINTER(c_char_p)),
        ("label_count", c_size_t),
        ("splits", POINTER(c_int32)),
        ("split_count", c_size_t),
        ("answer", POINTER(c_int32)),
        ("receipt", POINTER(c_int64)),
        ("reply_to", c_int64),
        ("needs_everyone", c_int32),
        ("inline_progress", c_int32),
        ("context", c_void_p),
        ("allocate", c_void_p),
        ("is_cancelled", c_void_p),
        ("is_awaited", c_void_p),
        ("done", c_void_p),
    ]


class Mpi(ctypes.Structure):
    _fields_ = [
        ("library", c_char_p),
        ("world", c_size_t),
        ("self", c_size_t),
        ("byte", c_size_t),
        ("any_source", c_int32),
        ("source_index", c_int32),
        ("finalize_at_exit", c_int32),
    ]


class Set(ctypes.Structure):
    _fields_ = [
        ("id", c_int32),
        ("size", c_int32),
        ("job_ranks", POINTER(c_int32)),
        ("rank", c_int32),
        ("comm", c_size_t),
        ("leaders", POINTER(c_int32)),
        ("hostnames", POINTER(c_char_p)),
        ("largest_host", c_int32),
        ("has_own_core", c_int32),
        ("segment_fd", c_int32),
    ]


class Config(ctypes.Structure):
    _fields_ = [
        ("everyone", Set),
        ("watch_comm", c_size_t),
        ("local_rank", c_int32),
        ("local_size", c_int32),
        ("report_seconds", c_double),
        ("deadlock_seconds", c_double),
        ("limit_seconds", c_double),
        ("launcher_pid", c_int32),
        ("cuda_library", c_char_p),
        ("nccl_library", c_char_p),
        ("pack_kernel", c_char_p),
        ("ucx_addresses", POINTER(c_char_p)),
        ("ucx_address_bytes", POINTER(c_size_t)),
    ]


class Timeline(ctypes.Structure):
    _fields_ = [
        ("records", c_int32),
        ("file", c_int32),
        ("tells_others", c_int32),
    ]


class Record(ctypes.Structure):
    _fields_ = [
        ("key", POINTER(ctypes.c_char)),
        ("key_bytes", c_size_t),
        ("kind", c_char_p),
        ("process_set", c_int32),
        ("peer", c_int32),
        ("recording", c_int32),
        ("number", ctypes.c_uint64),
        ("bytes", c_size_t),
        ("called", c_int64),
        ("started", c_int64),
        ("finished", c_int64),
    ]


# The result type, then the argument types.
_FUNCTIONS: Dict[str, Tuple[Any, ...]] = {
    "adopt_mpi": (c_char_p, POINTER(Mpi)),
    "open_ucx": (c_char_p, c_char_p, c_int, POINTER(c_void_p), POINTER(c_size_t)),
    "send_heartbeats": (None, c_int, c_double),
    "segment_bytes": (c_size_t, c_int, c_int, c_int),
    "start": (c_char_p, POINTER(Config)),
    "submit": (None, POINTER(Request)),
    "add_set": (c_char_p, POINTER(Set)),
    "remove_set": (c_char_p, c_int),
    "set_timeline": (c_char_p, POINTER(Timeline)),
    "take_records": (ctypes.c_long, POINTER(POINTER(Record))),
    "write_events": (None, c_char_p),
    "begin": (c_void_p, POINTER(Request), Allocator),
    "cancel": (None, c_void_p),
    "wait": (c_int, c_void_p, c_double),
    "message": (c_char_p, c_void_p),
    "release": (None, c_void_p),
    "control_traffic": (None, POINTER(ctypes.c_uint64)),
    "notice_cancellation": (None,),
    "stop": (None,),
    "fail": (None, c_char_p),
    "close": (c_char_p,),
    "abort_after": (None, c_double, c_int),
    "announce_after": (None, c_double, c_char_p),
    "query": (c_int, c_char_p, c_int),
    "own_share": (None, c_int, c_int64, POINTER(c_int64)),
    "release_shared": (None, c_void_p),
    "dtype": (c_int, c_char_p),
    "check_reduction": (c_char_p, c_int, c_int),
    "vector_instructions": (c_char_p,),
    "nccl_version": (c_int, c_char_p),
    "nccl_facts": (c_char_p, c_char_p, c_int, c_char_p, c_char_p),
    "nccl_obstacle": (c_char_p, POINTER(c_char_p), c_int),
    "pool_take": (c_void_p, c_size_t),
    "pool_return": (None, c_void_p),
}


@functools.lru_cache(maxsize=None)
def engine() -> ctypes.CDLL:
    spec = importlib.util.find_spec("hvd_tf._libengine")
    if spec is None:
        raise ImportError(
            "hvd_tf's engine is not built. If this is a checkout, run `pip install -e .` in it, "
            "or start Python from another folder to use the installed hvd_tf."
        )
    # Global, so that the framework shims resolve their hvdtf_* symbols to this copy.
    library = ctypes.CDLL(spec.origin, ctypes.RTLD_GLOBAL)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, f"hvdtf_{name}")
        function.restype, function.argtypes = result, arguments
    return library


@functools.lru_cache(maxsize=None)
def dtype_problem(dtype: str, reduction: Optional[int] = None) -> Optional[str]:
    """Why tensors of this dtype cannot be sent, or reduced with this op."""
    code = engine().hvdtf_dtype(dtype.encode())
    if code < 0:
        return f"A tensor of dtype {dtype} cannot be sent to other ranks."
    problem = reduction is not None and engine().hvdtf_check_reduction(code, reduction)
    return problem.decode() if problem else None


class EngineError(RuntimeError):
    """The engine could not start, stop, or change its process sets."""


def check(failure: Optional[bytes]) -> None:
    if failure is not None:
        raise EngineError(f"hvd_tf: {failure.decode(errors='replace')}")
