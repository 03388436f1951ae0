"""Running commands on the other hosts: through ssh, or through srun in a Slurm allocation."""

import os
import shlex
import shutil
import threading
from pathlib import Path
from typing import Callable, Dict, Iterable, List, Mapping, Optional, Sequence, Tuple

from hvd_tf._launcher import fan_out, hosts, slurm
from hvd_tf._launcher.plan import Plan

# Where users name a remote shell in place of ssh, and more arguments for it: for Open MPI 4 and 5,
# MPICH and Intel MPI. The agent obeys these, so mpirun must not get them as well.
_SHELL_VARIABLES = (
    "OMPI_MCA_plm_rsh_agent",
    "PRTE_MCA_plm_ssh_agent",
    "HYDRA_LAUNCHER_EXEC",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC",
)
_ARGUMENT_VARIABLES = (
    "OMPI_MCA_plm_rsh_args",
    "PRTE_MCA_plm_ssh_args",
    "HYDRA_LAUNCH_EXTRA_ARGS",  # Kubeflow's spelling
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
)
# By the prefix of a Hydra's variables, those that say which kind of launcher it is to use.
_KIND_VARIABLES = {
    "HYDRA_": ("HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP"),
    "I_MPI_": ("I_MPI_HYDRA_BOOTSTRAP",),
}
_NAME_MARK = "hvdrun-host="  # login scripts may print too


def mpirun_name(destination: str) -> str:
    """What mpirun calls a host. Its hostfile has room for neither a user nor an IPv6 address."""
    name = hosts.without_user(destination)
    return "ipv6-" + name.replace(":", "-").replace("%", "-") if ":" in name else name


class Agent:
    """A script that is called as ssh is. mpirun would split a command's options at spaces."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._hosts = list(plan.remote_hosts)
        self._seconds = plan.start_timeout or float(os.environ.get("HOROVOD_START_TIMEOUT") or 30)
        self._names: Dict[str, str] = {}  # what each host calls itself
        self._is_closed = threading.Event()
        self._senders: List[threading.Thread] = []
        self.has_local_ranks = len(self._hosts) < len(plan.hosts)
        asks_for_ssh = plan.ssh_port or plan.ssh_identity_file
        self.uses_srun = bool(self._hosts) and not asks_for_ssh and slurm.holds(self._hosts)
        shell = _chosen_shell() if self._hosts and not self.uses_srun else ["ssh"]
        self._tool = "srun" if self.uses_srun else os.path.basename(shell[0])
        lines = [
            "#!/bin/sh",
            'while [ "${1#-}" != "$1" ]; do shift; done',  # options that mpirun adds for ssh
            "host=$1; shift",
            *self._renamings(),
            *(_srun_lines() if self.uses_srun else _shell_lines(plan, shell)),
        ]
        self.path = folder / "agent"
        self.path.write_text("\n".join(lines) + "\n")
        self.path.chmod(0o700)

    def _renamings(self) -> Iterable[str]:
        """Shell text that turns mpirun's name for a host back into the user's."""
        names = {mpirun_name(destination): destination for destination in self._hosts}
        for name, destination in list(names.items()):
            names.setdefault(name.partition(".")[0], destination)  # Open MPI drops the domain
        yield "case $host in"
        for name, destination in names.items():
            if name != destination:
                yield f"  {shlex.quote(name)}) host={shlex.quote(destination)} ;;"
        yield "esac"

    def check_hosts(self) -> None:
        """mpirun would wait without a word for a host that does not answer."""
        results = self._run(dict.fromkeys(self._hosts, f"echo {_NAME_MARK}`uname -n`"))
        problems = fan_out.problems(results)
        if problems:
            how = " without a password" if self._tool == "ssh" else ""
            raise RuntimeError(f"{self._tool} cannot reach every host{how}:{problems}")
        for host, result in results.items():
            self._names[host] = result.output.rpartition(_NAME_MARK)[2].partition("\n")[0].strip()

    def run_together(
        self, scripts: Mapping[str, str], here: Callable[[], None], report: Callable[[str], None]
    ) -> threading.Thread:
        """Runs each script on the host that calls itself by that name, and ``here`` meanwhile.

        Connecting to many hosts takes seconds, so the scripts wait until all hosts are connected.
        The thread that is returned ends by calling ``report``, if some hosts have failed.
        """
        commands = {
            host: quote(["sh", "-c", f"{fan_out.AWAIT_RELEASE}; {scripts[name]}"])
            for host, name in self._names.items()
            if name in scripts
        }

        def run() -> None:
            problems = fan_out.problems(self._run(commands, here))
            if problems and not self._is_closed.is_set():
                report(problems)

        self._senders.append(threading.Thread(target=run, name="hvd_tf agent", daemon=True))
        self._senders[-1].start()
        return self._senders[-1]

    def close(self) -> None:
        """Gives up on the commands that still run."""
        self._is_closed.set()
        for thread in self._senders:
            thread.join()

    def _run(
        self, commands: Mapping[str, str], on_release: Optional[Callable[[], None]] = None
    ) -> Dict[str, fan_out.Result]:
        words = {host: [str(self.path), host, command] for host, command in commands.items()}
        return fan_out.run(words, self.path.parent, self._seconds, self._is_closed, on_release)


def obeyed_variables() -> List[str]:
    """Hydra's may be meant for another kind of launcher. Slurm sets them for srun in every job."""
    others = tuple(
        prefix
        for prefix, names in _KIND_VARIABLES.items()
        if _first_set(names)[1] not in ("", "ssh", "rsh")
    )
    return [name for name in _SHELL_VARIABLES + _ARGUMENT_VARIABLES if not name.startswith(others)]


def _first_set(names: Iterable[str]) -> Tuple[str, str]:
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), ("", ""))


def _first_obeyed(names: Sequence[str]) -> Tuple[str, str]:
    return _first_set(name for name in obeyed_variables() if name in names)


def _chosen_shell() -> List[str]:
    """As in Open MPI, colons part the alternatives, and the first that exists is taken."""
    name, text = _first_obeyed(_SHELL_VARIABLES)
    alternatives = [each.split() for each in text.split(":") if each.strip()]
    found = [words for words in alternatives if shutil.which(words[0])]
    if alternatives and not found:
        raise ValueError(f"{name} names no program that can be run: {text!r}.")
    return found[0] if found else ["ssh"]


def _shell_lines(plan: Plan, shell: List[str]) -> List[str]:
    options = [*shell[1:], *shlex.split(_first_obeyed(_ARGUMENT_VARIABLES)[1])]
    if os.path.basename(shell[0]) == "ssh":  # it takes the first value of an option, so the user's
        options += ["-x", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=no"]
    if plan.ssh_port:
        options += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file:
        options += ["-i", os.path.expanduser(plan.ssh_identity_file)]
    return [f'exec {quote([shutil.which(shell[0]) or shell[0], *options])} "$host" "$@"']


def _srun_lines() -> List[str]:
    unwanted = [name for name in os.environ if slurm.JOB_OPTIONS.match(name)]
    return [
        *(f"unset {name}" for name in unwanted),
        f'exec {quote(slurm.SRUN)} --nodelist="$host" /bin/sh -c "$*"',
    ]


def quote(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
