"""``python -m hvd_tf info``: what was found and what will be used. Run it under mpirun too."""

import importlib.util
from typing import Any, Dict, List, Optional

import hvd_tf
from hvd_tf._core import gpu, job
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import compat, mpi, network


def _tensorflow() -> str:
    if importlib.util.find_spec("tensorflow") is None:
        return "not installed"
    from hvd_tf._tensorflow.compat import tf  # compiles the ops, if this is their first use

    return f"{tf.version.VERSION}, with our ops loaded"


def _cuda() -> str:
    version = gpu.cuda_version()
    return f"driver for {version // 1000}.{version % 1000 // 10}" if version else "no driver"


def _nccl() -> str:
    code = gpu.nccl_version()
    if not code:
        return "none" if gpu.nccl_library() else "turned off by HVD_TF_NCCL"
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100} ({gpu.nccl_library()})"


def _this_rank() -> Dict[str, Any]:
    topology, gpus = job.current(), gpu.visible_gpus()
    index, host = topology.choose_gpu(len(gpus)), topology.hostnames[topology.rank]
    return {
        "host": host,
        "gpu": f"GPU {index}: {gpus[index].name} at {gpus[index].bus_id}" if gpus else None,
        "nccl": gpus and gpu.nccl_facts(topology.rank, host, gpus[index]),
    }


def cpu_transport() -> str:
    hosts = len(job.current().host_sizes)
    return "shared memory" + (f", and MPI between {hosts} hosts" if hosts > 1 else "")


def rdma_notice() -> Optional[str]:
    """A collective. It names the RDMA devices that MPI has not opened."""
    MPI, topology = mpi.start(), job.current()
    found = dict(zip(topology.hostnames, mpi.gather(MPI.COMM_WORLD, network.unused_rdma_devices())))
    hosts = [f"{', '.join(devices)} on {host}" for host, devices in found.items() if devices]
    if not hosts or len(topology.host_sizes) == 1:
        return None
    more = f", and on {len(hosts) - 1} more hosts" * (len(hosts) > 1)
    cause = "See docs/clusters.md for the causes."
    if topology.rank == 0 and compat.drops_ucx(compat.describe(MPI)):
        cause = "Open MPI has dropped its UCX, which was built without threads (--enable-mt)."
    return f"MPI does not use {hosts[0]}{more}. {cause}"


def _gpu_transport(ranks: List[Dict[str, Any]]) -> str:
    if not all(rank["gpu"] for rank in ranks):
        return "not available, since a rank has no GPU"
    obstacle = gpu.nccl_obstacle([rank["nccl"] for rank in ranks])
    return f"staged through host memory, since {obstacle}" if obstacle else "NCCL"


def show() -> None:
    hvd_tf.init()
    MPI = mpi.start()
    ranks = mpi.gather(MPI.COMM_WORLD, _this_rank())
    rdma = rdma_notice()
    if job.rank() != 0:
        return
    facts = {
        "hvd_tf": hvd_tf.__version__,
        "TensorFlow": _tensorflow(),
        "MPI": mpi.version(MPI),
        "Vector code": library.engine().hvdtf_vector_instructions().decode(),
        "CUDA": _cuda(),
        "NCCL": _nccl(),
        "CPU tensors": cpu_transport(),
        "GPU tensors": _gpu_transport(ranks),
    }
    if rdma:
        facts["RDMA"] = rdma
    for number, rank in enumerate(ranks):
        facts[f"Rank {number}"] = f"{rank['host']}, {rank['gpu'] or 'no GPU'}"
    print("\n".join(f"{name + ':':<13}{value}" for name, value in facts.items()))
