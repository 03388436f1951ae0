"""The shell around each rank, which reports the rank's start and its exit status.

mpiruns differ in whether they end a job when a rank fails, and in the status that they then give.
Reports go to stderr, after a random mark, so the launcher listens on no port.
"""

import shlex
from typing import Dict, Iterable, List, Sequence, Tuple

from hvd_tf._launcher import agent, compat

MARK = "_HVD_TF_MARK"  # the variable that holds the mark
# These reach a rank's whole process group, and the shell must outlive the program.
_SURVIVED = "HUP INT QUIT ABRT USR1 USR2 ALRM"
# Tells the shell alone that the job is stopping. If the program then fails, the shell stays until
# it gets SIGTERM, because mpirun would kill the other ranks as soon as it saw the failure.
_HOLD = "URG"

Process = Tuple[str, int]  # a shell's host name and pid


def command(program: Sequence[str], mark: str, path: str) -> List[str]:
    """The program is inside one argument, since mpirun takes a lone ":" for its own."""
    lines = [
        # Open MPI puts its own folder first on PATH, which would hide a virtual environment.
        f"{compat.RANK_VARIABLES} {MARK}={mark} PATH={shlex.quote(path)}",
        f"trap : {_SURVIVED}",
        "_hvd_hold= _hvd_end=exit",
        f"trap _hvd_hold=1 {_HOLD}",
        # mpirun ends the other ranks with SIGTERM when one aborts. They are not the cause.
        "trap _hvd_end=terminated TERM",
        f'echo "{mark} start $$ $HOROVOD_HOSTNAME" >&2',
        f"(exec {agent.quote(program)})",
        "s=$?",
        f'[ $s = 0 ] || [ -z "$_hvd_hold" ] || {{ trap "exit $s" TERM; echo "{mark} hold $s" >&2; '
        "while kill -0 $PPID; do sleep 1; done >/dev/null 2>&1; }",
        f'echo "{mark} $_hvd_end $s" >&2',
        "exit $s",
    ]
    return ["/bin/sh", "-c", "; ".join(lines)]


def kill_scripts(processes: Iterable[Process], name: str, holds: bool) -> Dict[str, str]:
    """By host name, shell text that signals the process groups of the ranks that run there."""
    by_host: Dict[str, List[int]] = {}
    for host, pid in processes:
        by_host.setdefault(host, []).append(pid)
    scripts = {}
    for host, pids in by_host.items():
        hold = f"kill -{_HOLD} {' '.join(map(str, pids))}; " if holds else ""
        groups = " ".join(f"-{pid}" for pid in pids)
        # A rank may have ended meanwhile.
        scripts[host] = f"{{ {hold}kill -{name} {groups}; }} 2>/dev/null; true"
    return scripts
