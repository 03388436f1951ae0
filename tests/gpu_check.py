"""Checks and times the engine on a real GPU. `scripts/gpu-check` runs it."""

import importlib.util
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness.build import ENGINE, EngineCopy, shared_library
from harness.launch import TESTS, Launch

from hvd_tf._core import gpu

VALUES = TESTS / "programs" / "gpu_values.py"
TORCH = TESTS / "programs" / "gpu_torch.py"
# Two ranks on one GPU must look like two hosts to NCCL, which then talks over loopback.
AS_TWO_HOSTS = ["sh", "-c", 'NCCL_HOSTID=rank$PMI_RANK$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
NCCL_OPTIONS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
STAGED = "staged through host memory"


def step(title, ranks, arguments, env, wrapper=()):
    start = time.monotonic()
    python = [*wrapper, sys.executable]
    with Launch(ranks, arguments, {**NCCL_OPTIONS, **env}, python=python, cwd=TESTS) as job:
        if job.wait(120) != 0:
            sys.exit(f"FAILED: {title}\n{job.output}")
        print(f"ok: {title} ({time.monotonic() - start:.0f} s)", flush=True)
        return job.output


def check_values(env, *options):
    program = [VALUES, *options]
    step("one rank over NCCL", 1, program, env)
    step("one rank, staged", 1, program, {**env, "HVD_TF_NCCL": "none"})
    if STAGED in step("two ranks on one GPU over NCCL", 2, program, env, AS_TWO_HOSTS):
        sys.exit("FAILED: those two ranks did not use NCCL")
    if STAGED not in step("two ranks on one GPU, staged", 2, program, env):
        sys.exit("FAILED: those two ranks did not stage")


def measure(folder, env, rounds=20, repeats=7):
    """Returns the two ratios that have targets."""
    sources = [
        TESTS / "gpu" / "timing.cc",
        ENGINE / "gpu" / "packer.cc",
        ENGINE / "gpu" / "device.cc",
    ]
    program = [TESTS / "programs" / "gpu_timing.py", shared_library(folder / "timing.so", *sources)]
    times = {}
    for ranks in (1, 2):
        output = step(
            f"timing at {ranks} rank(s)", ranks, [*program, rounds, repeats], env, AS_TWO_HOSTS
        )
        (line,) = [line for line in output.splitlines() if line.startswith("{")]
        times[ranks] = json.loads(line)
        print("  ms:", ", ".join(f"{name} {ms:.3f}" for name, ms in times[ranks].items()))
    return times[1]["copy"] / times[1]["packing"], times[2]["bare_nccl"] / times[2]["engine"]


def main():
    gpus = gpu.visible_gpus()
    if not gpus:
        sys.exit("gpu-check needs an NVIDIA GPU, and this machine has none that CUDA can see.")
    if not gpu.nccl_version() or not shutil.which("compute-sanitizer"):
        sys.exit("gpu-check needs NCCL (pip install nvidia-nccl-cu12) and compute-sanitizer.")
    if not importlib.util.find_spec("torch"):
        sys.exit("gpu-check needs a CUDA build of PyTorch.")
    print(
        f"{gpus[0].name}, CUDA driver {gpu.cuda_version()}, NCCL {gpu.nccl_version()}", flush=True
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = {"PYTHONPATH": EngineCopy(folder, ["-O3", "-ffp-contract=off"]).python_path}
        check_values(env)
        for title, wrapper in [("over NCCL", AS_TWO_HOSTS), ("staged", ())]:
            step(f"PyTorch on two ranks, {title}", 2, [TORCH, "cuda"], env, wrapper)
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
        sanitizer += ["--kernel-name", "kns=hvdtf_pack"]
        # With an allocation for each tensor, an overrun cannot hide in a neighbour.
        exact = {**env, "EXACT_DEVICE_ALLOCATIONS": "1"}
        step("the kernel under compute-sanitizer", 1, [VALUES, "--random", 30], exact, sanitizer)
        packing, whole = measure(folder, env)
    print(f"Packing reaches {packing:.0%} of a copy's bandwidth (target: 80%).")
    print(f"The set is {whole:.2f} times as fast as one NCCL call per tensor (target: 1.5).")
    sys.exit(0 if packing >= 0.8 and whole >= 1.5 else "FAILED: a speed target was missed")


if __name__ == "__main__":
    main()
