"""Hosts made of network namespaces, joined by a bridge or by a switch with a rate and a delay."""

import functools
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

NAMES = ["alpha", "beta", "gamma", "delta", "epsilon", *(f"host{i}" for i in range(6, 129))]
SUBNET = "10.203.0"
# All namespaces share one table of 1,024 learned neighbours.
_MOST_WITH_ARP = 24

# Stands in for ssh: enters the host's namespace and takes its name.
AGENT = """#!/bin/sh
printf '%s\\n' "$@" >>"$0.log"
while [ "${{1#-}}" != "$1" ]; do
  case $1 in -[opi]) shift ;; esac
  shift
done
host=$1
shift
exec ip netns exec {prefix}-"$host" unshare --uts --mount sh -c \\
  'hostname "$0" && mount --bind "$1" /etc/hosts && exec sh -c "$2"' "$host" {hosts} "$*"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30).stdout


class Link(NamedTuple):
    """Each host's port, in each direction."""

    bits_per_second: float
    delay: float  # seconds, one way from host to host
    congestion_control: str = "cubic"  # Linux's default, whatever this machine has chosen


@functools.lru_cache(maxsize=None)
def _switch_folder():
    folder = tempfile.TemporaryDirectory(prefix="hvd")
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-o", f"{folder.name}/switch"]
    subprocess.run(["g++", Path(__file__).with_name("switch.cc"), *flags], check=True)
    return folder


class Hosts:
    def __init__(self, count, folder, link=None):
        self._link, self._switch = link, None
        self.names = NAMES[:count]
        self.prefix = f"hvdtf{os.getpid()}{os.urandom(2).hex()}"
        self.agent = folder / "ssh"
        self._made = []
        hosts_file = folder / "hosts"
        lines = [f"{SUBNET}.{i + 1} {name}\n" for i, name in enumerate(self.names)]
        hosts_file.write_text("127.0.0.1 localhost\n" + "".join(lines))
        self.agent.write_text(AGENT.format(prefix=self.prefix, hosts=shlex.quote(str(hosts_file))))
        self.agent.chmod(0o755)

    def __enter__(self):
        try:
            hosts = [self._add(name) for name in self.names]
            self._join_by_switch(hosts) if self._link else self._join_by_bridge(hosts)
            for i, host in enumerate(hosts):
                ip("-n", host, "address", "add", f"{SUBNET}.{i + 1}/24", "dev", "eth0")
                ip("-n", host, "link", "set", "eth0", "up")
                ip("-n", host, "link", "set", "lo", "up")
                if len(hosts) > _MOST_WITH_ARP:
                    self._introduce(i, host)
                if self._link:
                    route = [
                        f"{SUBNET}.0/24",
                        "dev",
                        "eth0",
                        "congctl",
                        self._link.congestion_control,
                    ]
                    ip("-n", host, "route", "replace", *route)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _introduce(self, number, host):
        """Gives the host a fixed Ethernet address, and tells it those of the others."""
        lines = [f"link set eth0 address 02:00:00:00:00:{number:02x}"] + [
            f"neighbour add {SUBNET}.{i + 1} lladdr 02:00:00:00:00:{i:02x} dev eth0 nud permanent"
            for i in range(len(self.names))
        ]
        script = "\n".join(lines) + "\n"
        subprocess.run(["ip", "-n", host, "-batch", "-"], input=script, text=True, check=True)

    def _join_by_bridge(self, hosts):
        hub = self._add("hub")
        ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
        for name, host in zip(self.names, hosts):
            peer = ["peer", "name", "eth0", "netns", host]
            ip("-n", hub, "link", "add", "name", name, "type", "veth", *peer)
            ip("-n", hub, "link", "set", "dev", name, "master", "switch", "up")

    def _join_by_switch(self, hosts):
        command = [f"{_switch_folder().name}/switch", *map(str, self._link[:2]), *hosts]
        self._switch = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._switch.stdout.readline() == b"ready\n"
        for host in hosts:
            # A slow link stands for a fast one in slowed time, which TCP would take for idleness.
            ip("netns", "exec", host, "sysctl", "net.ipv4.tcp_slow_start_after_idle=0")
            if self._link.congestion_control == "bbr":
                # Over a long round trip, BBR would pace a frame each millisecond on each
                # connection, and so many small frames would exhaust the cores.
                ip("netns", "exec", host, "sysctl", "net.ipv4.tcp_tso_rtt_log=16")

    def __exit__(self, *_):
        if self._switch:
            self._switch.communicate(timeout=30)
        while self._made:
            ip("netns", "delete", self._made.pop())

    def _add(self, name):
        ip("netns", "add", f"{self.prefix}-{name}")
        self._made.append(f"{self.prefix}-{name}")
        return self._made[-1]

    def cut(self, name):
        """Drops the host's packets without telling either end."""
        ip("-n", f"{self.prefix}-hub", "link", "set", "dev", name, "nomaster")

    def bytes_sent(self, name):
        (link,) = json.loads(ip("-n", f"{self.prefix}-{name}", "-j", "-s", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]
