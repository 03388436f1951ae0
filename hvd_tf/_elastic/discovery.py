"""Which hosts an elastic job may use."""

import threading
from typing import Any, Callable, Dict

_PAUSE_SECONDS = 1


class HostDiscovery:
    """Tells an elastic job its hosts. A subclass defines the one method."""

    def find_available_hosts_and_slots(self) -> Dict[str, int]:
        """Every host that may be used now, with its number of slots."""
        raise NotImplementedError


class FixedHosts(HostDiscovery):
    """Always the given hosts, until ``set`` gives others."""

    def __init__(self, host_slots: Dict[str, int]) -> None:
        self.set(host_slots)

    def set(self, host_slots: Dict[str, int]) -> None:
        self._hosts = dict(host_slots)

    def find_available_hosts_and_slots(self) -> Dict[str, int]:
        return self._hosts


class Poller:
    """Keeps ``hosts`` up to date. Only a failure of the first attempt is raised."""

    def __init__(self, discovery: Any, announce: Callable[[str], None]) -> None:
        self._discovery, self._announce = discovery, announce
        self._is_stopped = threading.Event()
        self.hosts = self._find()
        threading.Thread(target=self._poll, name="hvd_tf discovery", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()

    def _find(self) -> Dict[str, int]:
        return dict(self._discovery.find_available_hosts_and_slots())

    def _poll(self) -> None:
        problem = ""
        while not self._is_stopped.wait(_PAUSE_SECONDS):
            try:
                self.hosts, problem = self._find(), ""
            except Exception as error:
                if str(error) != problem and not self._is_stopped.is_set():
                    self._announce(f"{str(error).rstrip('.')}. The last list of hosts stands.")
                problem = str(error)
