"""An elastic job under hvdrun, whose hosts a test can change and whose workers it can harm."""

import contextlib
import json
import os
import random
import re
import signal
import sys
import time

import numpy as np
from programs import elastic_frameworks, elastic_numpy

from harness.launch import ROOT, TESTS, Hvdrun

SILENCE = 2


class ElasticJob(Hvdrun):
    """`hosts` gives the first slots. With more than one host, they are network namespaces."""

    def __init__(self, folder, hosts, program, flags=(), env=None, namespaces=None):
        self.folder = folder
        self.set_hosts(hosts)
        flags = ["-np", sum(hosts.values()), "--host-discovery-script", "cat hosts", *flags]
        layout = "+".join("1" * (namespaces or len(hosts)))
        super().__init__(layout, [*flags, sys.executable, *program], env)
        self._cwd = folder

    def _command(self, folder):
        command = super()._command(folder)
        self._env["UCX_NET_DEVICES"] = "eth0" if self.hosts else "lo"
        if not self.hosts:
            del self._env["UCX_TLS"]  # leaves the choice to hvd_tf
        return command

    def set_hosts(self, hosts):
        self.slots = dict(hosts)
        self.write("hosts", "".join(f"{name}:{count}\n" for name, count in hosts.items()))

    def write(self, name, text=""):
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / name)

    def events(self, kind):
        found = map(json.loads, re.findall(r"<stdout>:@(.*\})\n", self.output))
        return [event for event in found if event["event"] == kind]

    def wait_until_training(self, size, after=0.0, timeout=240):
        """Returns what each rank said on its first step, once that many train together."""
        deadline = time.monotonic() + timeout
        while True:
            events = [event for event in self.events("trains") if event["time"] > after]
            last = max(events, key=lambda event: event["time"], default={})
            same = {e["rank"]: e for e in events if (e["step"], e["size"]) == (last["step"], size)}
            if len(same) == size == last["size"]:
                return [same[rank] for rank in range(size)]
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-8000:]
            time.sleep(0.02)

    def finish(self, alone=elastic_numpy.alone, tolerance=0):
        """Returns the number of steps, after checking the weights against one process's."""
        self.write("stop")
        assert self.wait() == 0, self.output[-8000:]
        done = self.events("done")
        (steps,) = {event["step"] for event in done}
        expected = alone(steps)
        for event in done:
            weights = np.load(self.folder / f"weights{event['rank']}.npy")
            assert np.abs(weights - expected).max() <= tolerance * np.abs(expected).max(), steps
        return steps


def numpy_job(folder, hosts, flags=("--min-np", 1), pause=0.01, **options):
    flags = [*flags, "--gloo-timeout-seconds", SILENCE]
    return ElasticJob(folder, hosts, [elastic_numpy.__file__, pause], flags, **options)


def check_framework(folder, kind):
    """Its graphs are built at size 1. The job grows, loses rank 0, and grows again."""
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, TESTS, ROOT / "compat"]))}
    with ElasticJob(folder, {"localhost": 1}, [elastic_frameworks.__file__, kind], env=env) as job:
        job.wait_until_training(1)
        job.set_hosts({"localhost": 2})
        first, second = job.wait_until_training(2)
        start = time.time()
        send_signal(first, signal.SIGKILL)
        assert job.wait_until_training(2, start)[1]["pid"] == second["pid"]
        job.finish(elastic_frameworks.alone, 1e-6)


def send_signal(event, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(event["pid"], number)


def chaos(folder, hosts, faults, seed):
    """Kills, freezes, adds and removes workers at random, often during the last fault's reset."""
    draw, counts = random.Random(seed), dict.fromkeys(["kill", "freeze", "add", "remove"], 0)
    with numpy_job(folder, hosts) as job:
        ranks = job.wait_until_training(sum(hosts.values()))
        while sum(counts.values()) < faults:
            start, slots, frozen = time.time(), dict(job.slots), []
            # One worker with the state is always spared, or the job would rightly fail.
            for victim in draw.sample(ranks, draw.randint(0, min(2, len(ranks) - 1))):
                time.sleep(draw.random() * 0.05)
                kind = draw.choices(["kill", "freeze"], [5, 1])[0]
                send_signal(victim, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
                frozen += [victim] * (kind == "freeze")
                counts[kind], slots = counts[kind] + 1, None
            if slots:
                host = draw.choice(list(slots))
                is_added = sum(slots.values()) <= 2 or (
                    sum(slots.values()) < 5 and draw.random() < 0.5
                )
                host = host if is_added or slots[host] else max(slots, key=slots.get)
                job.set_hosts({**slots, host: slots[host] + (1 if is_added else -1)})
                counts["add" if is_added else "remove"] += 1
            while True:
                ranks = job.wait_until_training(sum(job.slots.values()), start)
                if not {event["pid"] for event in ranks} & {event["pid"] for event in frozen}:
                    break
                start = time.time()
        return counts, job.finish()
