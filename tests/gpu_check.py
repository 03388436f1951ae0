"""Checks and times the engine on a real GPU. `scripts/gpu-check` runs it."""

import argparse
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness.build import ENGINE, EngineCopy, shared_library, with_doubles
from harness.launch import TESTS, Launch, mpirun

from hvd_tf._core import gpu

PROGRAMS = TESTS / "programs"
# Two ranks on one GPU must look like two hosts to NCCL, which then talks over loopback.
AS_TWO_HOSTS = ["sh", "-c", 'NCCL_HOSTID=rank$PMI_RANK$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
SANITIZER += ["--kernel-name", "kns=hvdtf_"]
STAGED = "staged through host memory"
STEP_SECONDS = 100
# A host that waited for the GPU would be blocked for 200 ms.
HOST_NOISE_MILLISECONDS = 5
REHEARSAL = "This was a rehearsal over test doubles. No GPU ran, and the timings mean nothing."


class Checks:
    """The steps. Each raises if it fails, and may return a line to report."""

    def __init__(self, folder, is_rehearsal, deadline):
        self.folder, self.is_rehearsal, self.deadline = folder, is_rehearsal, deadline
        self.env = {**LOOPBACK, "NCCL_DEBUG": "WARN"}
        self.torch_device = "cpu" if is_rehearsal else "cuda"
        self.rival = "gloo" if is_rehearsal else "nccl"
        self.values = [PROGRAMS / "gpu_values.py"]
        # Rounds, repeats, and the number by which each tensor's size is divided.
        self.timing = [1, 1, 64] if is_rehearsal else [10, 5, 1]
        if is_rehearsal:
            self.values += ["--small", "--random", 20, "--dtypes", "float32"]

    def steps(self):
        """The quick ones come first, in case time runs out."""
        two, none = dict(ranks=2, wrapper=AS_TWO_HOSTS), {"HVD_TF_NCCL": "none"}
        torch = [PROGRAMS / "gpu_torch.py", self.torch_device]
        return {
            "every collective, one rank over NCCL": lambda: self.check(self.values, 1),
            "every collective, two ranks over NCCL": lambda: self.check(self.values, **two),
            "PyTorch, two ranks over NCCL": lambda: self.check(torch, **two),
            "a killed peer": lambda: self.lose_a_peer(signal.SIGKILL),
            "a frozen peer": lambda: self.lose_a_peer(signal.SIGSTOP, "is not responding"),
            "a failure after the launch": self.fail_after_the_launch,
            "the speed of packing": lambda: self.time_engine(1, "packing", "copy", 0.8),
            "the speed of ResNet-50's gradients": lambda: self.time_engine(
                2, "engine", "bare_nccl", 1.5
            ),
            "the speed of a DDP step": self.time_ddp,
            "how long the host is blocked": self.time_host,
            "the speed of a sharded step": self.time_sharding,
            "torch.compile, two ranks over NCCL": lambda: self.check([*torch, "compiled"], **two),
            "our kernels under compute-sanitizer": self.sanitize,
            "every collective, one rank staged": lambda: self.check(self.values, 1, env=none),
            "every collective, two ranks staged": lambda: self.check(self.values, 2, stages=True),
            "PyTorch, two ranks staged": lambda: self.check(
                [*torch, "staged"], 2, stages=not self.is_rehearsal
            ),
        }

    def seconds_left(self):
        return round(min(STEP_SECONDS, self.deadline - time.monotonic()))

    def launch(self, program, ranks, wrapper=(), env=None):
        python = [*wrapper, sys.executable]
        return Launch(ranks, program, {**self.env, **(env or {})}, python=python, cwd=TESTS)

    def run(self, program, ranks, stages=False, **options):
        with self.launch(program, ranks, **options) as job:
            assert job.wait(self.seconds_left()) == 0, job.output
            assert (STAGED in job.output) == stages, f"the wrong transport ran:\n{job.output}"
            return job.output

    def check(self, *arguments, **options):
        output = self.run(*arguments, **options)
        assert "every value is right" in output, output

    def sanitize(self):
        wrapper = SANITIZER
        if self.is_rehearsal:  # a stand-in that takes the same place in the command
            wrapper = ["sh", "-c", f'shift {len(SANITIZER) - 1}; exec "$@"', *SANITIZER]
        assert shutil.which(wrapper[0]), f"{wrapper[0]} is not on the PATH"
        program = [*self.values, "--small", "--random", 30]
        # With an allocation for each tensor, an overrun cannot hide in a neighbour.
        self.check(program, 1, wrapper=wrapper, env={"EXACT_DEVICE_ALLOCATIONS": "1"})

    def lose_a_peer(self, signal_number, expected=""):
        env = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "10"}
        with self.launch([PROGRAMS / "gpu_endless.py"], 2, AS_TWO_HOSTS, env) as job:
            job.wait_for("running", self.seconds_left(), count=2)
            job.rank_process(1).send_signal(signal_number)
            assert job.wait(min(30, self.seconds_left())) != 0, job.output
            assert expected in job.output, job.output

    def fail_after_the_launch(self):
        with self.launch([PROGRAMS / "gpu_guard.py", "torch", "fails"], 2, AS_TWO_HOSTS) as job:
            job.wait_for("nothing was saved", min(30, self.seconds_left()))

    def milliseconds(self, program, ranks):
        output = self.run([*program, *self.timing], ranks, wrapper=AS_TWO_HOSTS)
        (line,) = [line for line in output.splitlines() if line.startswith("{")]
        return json.loads(line)

    def compare(self, times, ours, theirs, target):
        ratio = times[theirs] / times[ours]
        report = f"{ours} {times[ours]:.3f} ms, {theirs} {times[theirs]:.3f} ms: "
        report += f"{ratio:.2f} times as fast (target: {target})"
        assert ratio >= target or self.is_rehearsal, report
        return report

    def time_engine(self, ranks, *comparison):
        library = self.folder / "timing.so"
        if not library.exists():
            sources = [ENGINE / "gpu" / "packer.cc", ENGINE / "gpu" / "device.cc"]
            shared_library(library, TESTS / "gpu" / "timing.cc", *sources)
        times = self.milliseconds([PROGRAMS / "gpu_timing.py", library], ranks)
        return self.compare(times, *comparison)

    @functools.cached_property
    def step_times(self):
        times = {}
        for backend in ["hvd_tf", self.rival]:
            arguments = [backend, self.torch_device, self.folder / "store"]
            times.update(self.milliseconds([PROGRAMS / "gpu_step_timing.py", *arguments], 2))
        return times

    def time_ddp(self):
        return self.compare(self.step_times, "hvd_tf step", f"{self.rival} step", 0.95)

    def time_sharding(self):
        return self.compare(self.step_times, "sharded step", "unsharded step", 0.9)

    def time_host(self):
        times, names = self.step_times, ["hvd_tf", "unsharded", "sharded"]
        report = "; ".join(
            f"{name} {times[f'{name} blocked']:.1f} ms, beside {times[f'{name} host']:.1f} of work"
            for name in [*names, self.rival]
        )
        longest = max(times[f"{name} blocked"] for name in names)
        limit = max(0, times[f"{self.rival} blocked"]) + HOST_NOISE_MILLISECONDS
        assert longest <= limit or self.is_rehearsal, report
        return report


def run_steps(steps, seconds_left):
    """Goes on after a failure, and returns the titles of the steps that did not pass."""
    failed = []
    for title, step in steps.items():
        start = time.monotonic()
        try:
            assert seconds_left() > 0, "no time was left for it"
            report = step()
            print(f"ok: {title} ({time.monotonic() - start:.0f} s) {report or ''}", flush=True)
        except Exception as error:
            failed.append(title)
            reason = "".join(traceback.format_exception_only(type(error), error))
            print(f"FAILED: {title}\n{reason[:300]}{reason[300:][-2500:]}", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="take every step without a GPU")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit")
    arguments = parser.parse_args()
    # The last step may need a while to end its job.
    deadline = time.monotonic() + arguments.minutes * 60 - 20
    if arguments.rehearse:
        os.environ.update(with_doubles(DOUBLE_GPU_COUNT="1"))
    gpus = gpu.visible_gpus()
    if not gpus:
        sys.exit("gpu-check needs an NVIDIA GPU, and this machine has none that CUDA can see.")
    print(f"{gpus[0].name}, CUDA driver {gpu.cuda_version()}, NCCL at {gpu.nccl_library()}")
    print(f"MPI: {shutil.which(mpirun()[0])}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        checks = Checks(Path(name), arguments.rehearse, deadline)
        flags = ["-O0"] if arguments.rehearse else ["-O3", "-ffp-contract=off"]
        checks.env["PYTHONPATH"] = EngineCopy(checks.folder, flags).python_path
        steps = checks.steps()
        failed = run_steps(steps, checks.seconds_left)
    print(f"{len(steps) - len(failed)} of {len(steps)} steps passed.")
    if arguments.rehearse:
        print(REHEARSAL)
    sys.exit(f"FAILED: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
