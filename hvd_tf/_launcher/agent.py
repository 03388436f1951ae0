"""Running commands on the other hosts: through ssh, or through srun in a Slurm allocation."""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterable, List, Sequence

from hvd_tf._launcher import hosts, slurm
from hvd_tf._launcher.plan import Plan


def mpirun_name(destination: str) -> str:
    """What mpirun calls a host. Its hostfile has room for neither a user nor an IPv6 address."""
    name = hosts.without_user(destination)
    return "ipv6-" + name.replace(":", "-").replace("%", "-") if ":" in name else name


class Agent:
    """A script that is called as ssh is. mpirun would split a command's options at spaces."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._hosts = list(plan.remote_hosts)
        self.has_local_ranks = len(self._hosts) < len(plan.hosts)
        self._seconds = plan.start_timeout or float(os.environ.get("HOROVOD_START_TIMEOUT") or 30)
        asks_for_ssh = plan.ssh_port or plan.ssh_identity_file
        self.uses_srun = bool(self._hosts) and not asks_for_ssh and slurm.holds(self._hosts)
        lines = [
            "#!/bin/sh",
            'while [ "${1#-}" != "$1" ]; do shift; done',  # options that mpirun adds for ssh
            "host=$1; shift",
            *self._renamings(),
            *(_srun_lines() if self.uses_srun else _ssh_lines(plan)),
        ]
        self.path = folder / "agent"
        self.path.write_text("\n".join(lines) + "\n")
        self.path.chmod(0o700)

    def _renamings(self) -> Iterable[str]:
        """Shell text that turns mpirun's name for a host back into the user's."""
        yield "case $host in"
        names = [(mpirun_name(destination), destination) for destination in self._hosts]
        # Open MPI drops a name's domain.
        for name, destination in names + [(n.partition(".")[0], d) for n, d in names]:
            yield f"  {shlex.quote(name)}) host={shlex.quote(destination)} ;;"
        yield "esac"

    def check_hosts(self) -> None:
        """mpirun would wait without a word for a host that does not answer."""
        problems = "".join(self.run_on_remote_hosts("true"))
        if problems and self.uses_srun:
            raise RuntimeError(f"srun cannot reach every host:{problems}")
        if problems:
            raise RuntimeError(f"ssh cannot reach every host without a password:{problems}")

    def run_on_remote_hosts(self, command: str) -> List[str]:
        """Returns a line for each host on which the command failed."""

        def problem(host: str) -> str:
            try:
                result = subprocess.run(
                    [str(self.path), host, command],
                    input="",
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=self._seconds,
                    start_new_session=True,  # out of the reach of Ctrl-C
                )
            except subprocess.TimeoutExpired:
                return f"\n  {host}: no answer in {self._seconds:g} s"
            return f"\n  {host}: {result.stderr.strip()}" if result.returncode else ""

        with ThreadPoolExecutor(32) as pool:
            return list(filter(None, pool.map(problem, self._hosts)))


def _ssh_lines(plan: Plan) -> List[str]:
    options = ["-x", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=no"]
    if plan.ssh_port:
        options += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file:
        options += ["-i", os.path.expanduser(plan.ssh_identity_file)]
    return [f'exec {quote([shutil.which("ssh") or "ssh", *options])} "$host" "$@"']


def _srun_lines() -> List[str]:
    unwanted = [name for name in os.environ if slurm.JOB_OPTIONS.match(name)]
    return [
        *(f"unset {name}" for name in unwanted),
        f'exec {quote(slurm.SRUN)} --nodelist="$host" /bin/sh -c "$*"',
    ]


def quote(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
