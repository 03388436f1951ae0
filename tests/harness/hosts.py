"""Hosts made of network namespaces, joined by a bridge in a namespace of its own."""

import json
import os
import shlex
import subprocess

NAMES = ["alpha", "beta", "gamma", "delta", "epsilon", *(f"host{i}" for i in range(6, 17))]
SUBNET = "10.203.0"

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


class Hosts:
    def __init__(self, count, folder):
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
            hub = self._add("hub")
            ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
            for i, name in enumerate(self.names):
                host = self._add(name)
                peer = ["peer", "name", "eth0", "netns", host]
                ip("-n", hub, "link", "add", "name", name, "type", "veth", *peer)
                ip("-n", hub, "link", "set", "dev", name, "master", "switch", "up")
                ip("-n", host, "address", "add", f"{SUBNET}.{i + 1}/24", "dev", "eth0")
                ip("-n", host, "link", "set", "eth0", "up")
                ip("-n", host, "link", "set", "lo", "up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        while self._made:
            ip("netns", "delete", self._made.pop())

    def _add(self, name):
        ip("netns", "add", f"{self.prefix}-{name}")
        self._made.append(f"{self.prefix}-{name}")
        return self._made[-1]

    def cut(self, name):
        """Drops the host's packets without telling either end."""
        ip("-n", f"{self.prefix}-hub", "link", "set", "dev", name, "nomaster")

    def limit(self, rate):
        """Limits what each host sends, as to "1gbit"."""
        for name in self.names:
            shaper = ["qdisc", "add", "dev", "eth0", "root", "tbf", "rate", rate]
            ip(
                "netns",
                "exec",
                f"{self.prefix}-{name}",
                "tc",
                *shaper,
                "burst",
                "128k",
                "limit",
                "8m",
            )

    def bytes_sent(self, name):
        (link,) = json.loads(ip("-n", f"{self.prefix}-{name}", "-j", "-s", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]
