"""Starts one job under mpirun."""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Optional, Sequence

from hvd_tf._core import open_files, settings
from hvd_tf._launcher import compat, output, wrapper
from hvd_tf._launcher.agent import Agent, quote
from hvd_tf._launcher.monitor import Listener, Monitor
from hvd_tf._launcher.plan import Plan

_PR_SET_PDEATHSIG = 1
_FILES_FOR_A_HOST = 4  # mpirun holds the three streams of its ssh, and a connection


def launch(
    plan: Plan,
    program: Sequence[str],
    listener: Optional[Listener] = None,
    python: str = sys.executable,
    forwards_signals: bool = False,
) -> int:
    """Returns 128 plus the signal that stopped the job, the first failing rank's status, or 0."""
    settings.stop_seconds()  # refuses a bad value before anything has started
    mpirun = compat.find(python)
    with tempfile.TemporaryDirectory(prefix="hvdrun-") as name:
        agent = Agent(plan, Path(name))
        agent.check_hosts()
        open_files.allow(_FILES_FOR_A_HOST * len(plan.hosts))
        command, env = compat.command(mpirun, plan, agent, Path(name, "hosts"))
        mark = f"hvdrun-{secrets.token_hex(8)}"
        command += wrapper.command(program, mark, env.get("PATH", os.defpath))
        if plan.verbose:
            print("hvdrun:", quote(command), file=sys.stderr)
        printer = output.Printer(plan)
        prctl = ctypes.CDLL(None).prctl
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE if listener else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C would make Open MPI kill its ranks within 2 s
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        ) as process:
            monitor = Monitor(process, mpirun, agent, printer, plan.size, mark.encode(), listener)
            if forwards_signals:
                monitor.take_over_signals()
            return monitor.wait()
