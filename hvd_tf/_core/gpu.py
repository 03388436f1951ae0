"""Finds CUDA and NCCL. The engine opens them when a tensor first arrives on a GPU."""

import ctypes
import importlib.util
import os
from pathlib import Path
from typing import List, NamedTuple, Optional

PACK_KERNEL = Path(__file__).parents[1] / "_engine" / "gpu" / "pack.ptx"
_NCCL = "libnccl.so.2"
_OLDEST_NCCL = 2400


class Gpu(NamedTuple):
    name: str
    bus_id: str


def cuda_library() -> str:
    return os.environ.get("_HVD_TF_CUDA_DOUBLE", "libcuda.so.1")


def nccl_library() -> str:
    """The user's choice, or the one that pip put beside the framework, or the system's."""
    chosen = os.environ.get("HVD_TF_NCCL", "").strip()
    if chosen.lower() == "none":
        return ""
    if chosen and not os.path.isfile(chosen):
        raise ValueError(f"HVD_TF_NCCL must be the path of {_NCCL}, or none, not {chosen!r}.")
    if chosen:
        return os.path.abspath(chosen)
    nvidia = importlib.util.find_spec("nvidia")
    for folder in nvidia and nvidia.submodule_search_locations or []:
        path = os.path.join(folder, "nccl", "lib", _NCCL)
        if os.path.exists(path):
            return path
    return _NCCL


def cuda_version() -> int:
    """As 12040 for a driver that runs CUDA 12.4, or 0 for none."""
    return _version(cuda_library(), "cuDriverGetVersion")


def nccl_version() -> int:
    """NCCL's own code, as 22703 for 2.27.3, or 0 if there is none that we can use."""
    version = _version(nccl_library(), "ncclGetVersion")
    return version if version >= _OLDEST_NCCL else 0


def visible_gpus() -> List[Gpu]:
    driver, count = _open(cuda_library()), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus = []
    for ordinal in range(count.value):
        device, texts = ctypes.c_int(), [ctypes.create_string_buffer(256) for _ in Gpu._fields]
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        for read, text in zip([driver.cuDeviceGetName, driver.cuDeviceGetPCIBusId], texts):
            read(text, len(text), device)
        gpus.append(Gpu(*(text.value.decode() for text in texts)))
    return gpus


def _open(path: str) -> Optional[ctypes.CDLL]:
    try:
        return ctypes.CDLL(path) if path else None
    except OSError:
        return None


def _version(path: str, function: str) -> int:
    version, read = ctypes.c_int(), getattr(_open(path), function, None)
    return version.value if read and read(ctypes.byref(version)) == 0 else 0
