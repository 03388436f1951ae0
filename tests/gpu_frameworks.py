"""Runs a real CUDA build of a framework over the doubles. `scripts/gpu-frameworks` runs it."""

import sys
from pathlib import Path

from harness.build import shared_library, with_doubles
from harness.launch import TESTS, run

# The driver's version, and the libraries without which the framework sees no GPU.
NEEDS = {
    "tf1.15": (
        10000,
        "cudart.so.10.0 cublas.so.10.0 cufft.so.10.0 curand.so.10.0 cusolver.so.10.0 "
        "cusparse.so.10.0 cudnn.so.7",
    ),
    "latest": (
        12090,
        "cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusolver.so.11 "
        "cusparse.so.12 cudnn.so.9 nvJitLink.so.12 nvidia-ml.so.1",
    ),
    "torch": (13000, ""),
}


def environment(framework):
    version, libraries = NEEDS[framework]
    env = with_doubles(DOUBLE_GPU_COUNT="2", DOUBLE_CUDA_VERSION=str(version))
    folder, source = Path(env["TMPDIR"]), TESTS / "gpu" / "frameworks_double.cc"
    double = shared_library(folder / "frameworks.so", source, env.pop("_HVD_TF_CUDA_DOUBLE"))
    for name in ["cuda.so.1", *libraries.split()]:
        (folder / f"lib{name}").symlink_to(double)
    # Preloaded, so that they also come before what a framework was linked with.
    return {**env, "LD_PRELOAD": f"{double}:{env['HVD_TF_NCCL']}", "LD_LIBRARY_PATH": str(folder)}


def check(framework):
    """Returns each rank's report."""
    name = "gpu_torch_doubles.py" if framework == "torch" else "gpu_tensorflow_doubles.py"
    output = run(2, [TESTS / "programs" / name], 600, env=environment(framework))
    return [line for line in output.splitlines() if " on GPU " in line]


if __name__ == "__main__":
    print(*check(sys.argv[1]), sep="\n")
