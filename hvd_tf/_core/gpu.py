"""Finds CUDA and NCCL. The engine opens them when a tensor first arrives on a GPU."""

import ctypes
import importlib.util
import os
from pathlib import Path
from typing import List, NamedTuple, Optional

from hvd_tf._core.binding import library

PACK_KERNEL = Path(__file__).parents[1] / "_engine" / "gpu" / "pack.ptx"
_NCCL = "libnccl.so.2"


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
    driver, version = _open_driver(), ctypes.c_int()
    return version.value if driver and driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else 0


def nccl_version() -> int:
    """NCCL's own code, as 22703 for 2.27.3, or 0 if there is none that we can use."""
    path = nccl_library()
    return library.engine().hvdtf_nccl_version(os.fsencode(path)) if path else 0


def nccl_facts(rank: int, hostname: str, gpu: Gpu) -> str:
    """This rank's part of what ``nccl_obstacle`` takes."""
    path, host, bus_id = map(os.fsencode, [nccl_library(), hostname, gpu.bus_id])
    return os.fsdecode(library.engine().hvdtf_nccl_facts(path, rank, host, bus_id))


def nccl_obstacle(facts: List[str]) -> Optional[str]:
    """Why the engine would stage GPU tensors, rather than use NCCL."""
    texts = (ctypes.c_char_p * len(facts))(*map(os.fsencode, facts))
    obstacle = library.engine().hvdtf_nccl_obstacle(texts, len(facts))
    return obstacle and os.fsdecode(obstacle)


def visible_gpus() -> List[Gpu]:
    driver, count = _open_driver(), ctypes.c_int()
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


def _open_driver() -> Optional[ctypes.CDLL]:
    try:
        return ctypes.CDLL(cuda_library())
    except OSError:
        return None
