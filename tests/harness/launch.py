"""One run of a program under the real mpirun. It has a timeout, and leaves nothing behind."""

import contextlib
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from harness import shared_memory
from harness.hosts import SUBNET, Hosts

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
_SESSION_FOLDERS = ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"]
# Open MPI 5's launcher takes loopback only where there is no other interface.
_ONLY_LOOPBACK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.lru_cache(maxsize=None)
def mpirun():
    """The one beside this Python, if a wheel brought one, and Open MPI's major version or 0."""
    beside = Path(sys.executable).with_name("mpirun")
    path = str(beside) if beside.exists() else "mpirun"
    version = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30)
    open_mpi = re.search(r"\(Open MPI\) (\d+)", version.stdout)
    return path, int(open_mpi[1]) if open_mpi else 0


def ranks_per_host(layout):
    """A layout is 3 for three ranks on this machine, or "2+1" for two hosts."""
    return [int(count) for count in str(layout).split("+")]


def _open_mpi_interfaces(interface):
    names = ["btl_tcp_if_include", *["oob_tcp_if_include"] * (mpirun()[1] < 5)]
    return dict.fromkeys(names, interface)


def _launcher(counts, hosts):
    path, is_open_mpi = mpirun()
    command = [path, "-np", str(sum(counts))]
    interface = "eth0" if hosts else "lo"
    slots = hosts and ",".join(f"{name}:{count}" for name, count in zip(hosts.names, counts))
    if is_open_mpi:
        command += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        options = dict(pml="ob1", btl="self,vader,tcp", plm_rsh_no_tree_spawn="1")
        options.update(_open_mpi_interfaces(interface))
        if hosts:
            options["plm_rsh_agent"] = str(hosts.agent)
            command += ["-H", slots]
        return command + [word for item in options.items() for word in ("--mca", *item)]
    if not hosts:
        return [*command, "-genv", "UCX_TLS", "sm,self", "-localhost", "127.0.0.1"]
    # Left to itself, UCX would find shared memory between the namespaces.
    command += ["-genv", "UCX_TLS", "tcp,self", "-genv", "UCX_NET_DEVICES", interface]
    command += ["-hosts", slots, "-localhost", f"{SUBNET}.1"]
    return [*command, "-launcher", "ssh", "-launcher-exec", str(hosts.agent)]


class Launch:
    """``with Launch(2, ["train.py"]) as job``. On leaving, whatever still runs is killed."""

    def __init__(
        self, layout, arguments, env=None, python=(sys.executable,), cwd=None, under=(), link=None
    ):
        self._counts = ranks_per_host(layout)
        self.size = sum(self._counts)
        self._program = [*map(str, python), *map(str, arguments)]
        self._under = list(under)
        self._cwd = cwd
        self._link = [link] if link else []
        self._marker = uuid.uuid4().hex
        self._env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(TESTS)]),
            "PYTHONUNBUFFERED": "1",
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "HVD_TF_TEST_LAUNCH": self._marker,
            **(env or {}),
        }

    def __enter__(self):
        self._shared_before = shared_memory.files()
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvd")))
            self.hosts = None
            if len(self._counts) > 1:
                self.hosts = stack.enter_context(Hosts(len(self._counts), folder, *self._link))
            command = self._command(folder)
            if self.hosts:
                command = [
                    self.hosts.agent,
                    self.hosts.names[0],
                    "exec",
                    *map(shlex.quote, command),
                ]
            elif mpirun()[1] >= 5 and os.geteuid() == 0:
                command = [*_ONLY_LOOPBACK, *command]
            self._log = folder / "output"
            with open(self._log, "ab") as log:
                self.process = subprocess.Popen(
                    [*self._under, *command],
                    env={**self._env, **dict.fromkeys(_SESSION_FOLDERS, str(folder))},
                    cwd=self._cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    # A shell starts background commands with it ignored.
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                )
            stack.callback(self._kill)
            self._cleanup = stack.pop_all()
        return self

    def _command(self, folder):
        return _launcher(self._counts, self.hosts) + self._program

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, timeout=120, count=1):
        deadline = time.monotonic() + timeout
        while True:
            has_ended = self.process.poll() is not None
            if self.output.count(text) >= count:
                return
            assert not has_ended, f"the job ended without {text!r}:\n{self.output}"
            assert time.monotonic() < deadline, f"no {text!r} in {timeout} s:\n{self.output}"
            time.sleep(0.02)

    def wait(self, timeout=120):
        """Returns the exit status, after checking that nothing of the job is left."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"still running after {timeout} s:\n{self.output}"
            time.sleep(0.01)
        self.ended_at = time.time()
        _, alive = psutil.wait_procs(self._processes(), timeout=3)
        assert not self._processes(), f"left running: {alive}\n{self.output}"
        files = shared_memory.files() - self._shared_before
        assert not files, f"left in /dev/shm: {sorted(files)}\n{self.output}"
        return self.process.returncode

    def rank_process(self, rank):
        (process,) = [
            process
            for process in self._processes()
            if str(rank) in map(process.info["environ"].get, ["PMI_RANK", "OMPI_COMM_WORLD_RANK"])
        ]
        return process

    def rank_pids(self):
        """Those that the ranks have printed, after "pid"."""
        return [int(pid) for pid in re.findall(r"\bpid (\d+)\n", self.output)]

    def _processes(self):
        """Those that this launch started, known by the marker in their environment."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("HVD_TF_TEST_LAUNCH") == self._marker
        ]

    def _kill(self):
        if self.process.poll() is None:
            self.process.terminate()  # lets mpirun remove its files
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(10)


class Hvdrun(Launch):
    """The same under our own launcher. The layout only makes the hosts, and an ssh for them."""

    def __init__(self, layout, arguments, env=None, command=None, aliases=None, link=None):
        """`aliases` gives the host for further destinations that ssh is to accept."""
        self._aliases = aliases or {}
        python = command or [sys.executable, "-m", "hvd_tf._launcher.command"]
        super().__init__(layout, arguments, env, python, link=link)

    def _command(self, folder):
        interface = "eth0" if self.hosts else "lo"
        self.ssh_log = folder / "destinations.log"
        (folder / "bin").mkdir()
        if self.hosts:
            cases = "".join(f"{alias}) word={host} ;; " for alias, host in self._aliases.items())
            ssh = folder / "bin" / "ssh"
            ssh.write_text(
                f'#!/bin/sh\nprintf "%s\\n" "$@" >>{self.ssh_log}\n'
                f'for word; do shift; case $word in {cases}esac; set -- "$@" "$word"; done\n'
                f'exec {self.hosts.agent} "$@"\n'
            )
            ssh.chmod(0o755)
        self._env.update(
            PATH=f"{folder / 'bin'}:{os.environ['PATH']}",
            TMPDIR=str(folder),
            UCX_TLS="tcp,self" if self.hosts else "sm,self",
            OMPI_MCA_pml="ob1",
            OMPI_MCA_btl="self,vader,tcp",
            **{f"OMPI_MCA_{name}": x for name, x in _open_mpi_interfaces(interface).items()},
        )
        return self._program


def run(layout, arguments, timeout=120, **options):
    """Runs a program that must succeed, and returns its output."""
    with Launch(layout, arguments, **options) as job:
        assert job.wait(timeout) == 0, job.output
        return job.output
