"""Reaching the other hosts."""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hvd_tf._launcher.plan import Plan


def write_agent(plan: Plan, folder: Path) -> Path:
    """A script for mpirun to call, since it would split ssh's options at spaces."""
    options = ["-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=no"]
    if plan.ssh_port:
        options += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file:
        options += ["-i", os.path.expanduser(plan.ssh_identity_file)]
    command = " ".join(map(shlex.quote, [shutil.which("ssh") or "ssh", *options]))
    agent = folder / "agent"
    agent.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    agent.chmod(0o700)
    return agent


def check_hosts(plan: Plan, agent: Path) -> None:
    """mpirun would wait without a word for a host that does not answer."""
    seconds = plan.start_timeout or float(os.environ.get("HOROVOD_START_TIMEOUT") or 30)

    def problem(host: str) -> str:
        try:
            result = subprocess.run(
                [str(agent), host, "true"],
                input="",
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return f"\n  {host}: no answer in {seconds:g} s"
        return f"\n  {host}: {result.stderr.strip()}" if result.returncode else ""

    with ThreadPoolExecutor(32) as pool:
        problems = "".join(pool.map(problem, plan.remote_hosts))
    if problems:
        raise RuntimeError(f"ssh cannot reach every host without a password:{problems}")
