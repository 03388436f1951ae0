"""Finding hosts by running the user's command."""

import contextlib
import os
import signal
import subprocess
from typing import Optional

from hvd_tf._elastic.discovery import FixedHosts, HostDiscovery
from hvd_tf._launcher import hosts, plan

_SECONDS = 30


class HostDiscoveryScript(HostDiscovery):
    """Runs a shell command that prints a line for each host, as in a hostfile.

    Args:
        discovery_script: The command.
        slots: The slots of a host whose line has no count; by default, one.
    """

    def __init__(self, discovery_script: str, slots: Optional[int] = None) -> None:
        self._command, self._slots = discovery_script, slots or 1

    def find_available_hosts_and_slots(self) -> hosts.Hosts:
        what = f"The discovery script {self._command!r}"
        with subprocess.Popen(
            self._command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8-sig",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output, complaints = process.communicate(timeout=_SECONDS)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise RuntimeError(f"{what} has not finished in {_SECONDS} s.") from None
        if process.returncode:
            raise RuntimeError(
                f"{what} exited with status {process.returncode}: {complaints.strip()[-500:]}"
            )
        return hosts.from_discovery(output, self._slots, what)


def choose_discovery(
    script: Optional[str],
    slots: Optional[int],
    ranks: Optional[int],
    listed: Optional[str],
    hostfile: Optional[str],
) -> HostDiscovery:
    if script is None:
        found = plan.find_slots(ranks, listed, hostfile)
        hosts.fill(found, ranks or 1)  # refuses too few slots, since no more will come
        return FixedHosts(found)
    if listed or hostfile:
        raise ValueError(f"Give a discovery script or hosts, not both: got {listed or hostfile!r}.")
    return HostDiscoveryScript(script, slots)
