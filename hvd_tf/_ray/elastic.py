"""Elastic training on a Ray cluster."""

import base64
import dataclasses
import functools
import math
import pickle
import sys
import time
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import ray

from hvd_tf._core.bootstrap import interfaces
from hvd_tf._core.bootstrap.driver_link import Message
from hvd_tf._elastic.discovery import HostDiscovery
from hvd_tf._elastic.driver import Driver
from hvd_tf._elastic.policy import Policy
from hvd_tf._elastic.worker import Worker
from hvd_tf._ray.elastic_worker import ActorProcess


def _resources_by_host(name: str) -> Dict[str, float]:
    totals: Dict[str, float] = {}
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        host = node["NodeManagerAddress"]
        totals[host] = totals.get(host, 0) + node["Resources"].get(name, 0)
    return totals


@dataclasses.dataclass
class _NodeDiscovery(HostDiscovery):
    cpus: float
    gpus: float

    def find_available_hosts_and_slots(self) -> Dict[str, int]:
        cpus, gpus = map(_resources_by_host, ("CPU", "GPU"))

        def slots(host: str) -> int:
            needs = (cpus[host], self.cpus), (gpus.get(host, 0), self.gpus)
            return math.floor(min(total / each for total, each in needs if each))

        return {host: slots(host) for host in cpus if slots(host)}


class ElasticGroup:
    """``discovery`` is None to use every node of the cluster."""

    def __init__(
        self,
        policy: Policy,
        discovery: Any,
        cpus: float,
        gpus: float,
        env: Dict[str, Any],
        nics: Any,
    ) -> None:
        self._policy, self._cpus, self._gpus = policy, cpus, gpus
        self._discovery = discovery or _NodeDiscovery(cpus, gpus)
        self._env: Dict[str, Any] = interfaces.variables(sorted(nics or []))
        self._env.update(env, HOROVOD_ELASTIC="1")

    def wait_for_slots(self) -> None:
        deadline = time.monotonic() + self._policy.timeout
        while True:
            hosts = self._discovery.find_available_hosts_and_slots()
            if sum(hosts.values()) >= self._policy.min_size:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"The job needs {self._policy.min_size} workers, but after "
                    f"{self._policy.timeout:g} s the cluster's slots are {hosts}."
                )
            time.sleep(0.5)

    def run(self, function: Callable[[], Any], callbacks: Optional[Sequence[Any]]) -> List[Any]:
        """The results of the workers that finished, by their last ranks."""
        results: Dict[Tuple[Any, int], Any] = {}

        def on_message(worker: Worker, message: Message) -> None:
            if message["kind"] == "result":
                results[worker.rank or 0, worker.number] = message["result"]
            elif message["kind"] == "raised":
                _announce(f"{worker} has raised: {message['text']}")
            else:
                info = pickle.loads(base64.b64decode(message["info"]))
                for callback in callbacks or []:
                    callback(info)

        start = functools.partial(self._start, function)
        Driver(self._policy, self._discovery, start, _announce, on_message).run()
        return [results[key] for key in sorted(results)]

    def _start(self, function: Callable[[], Any], worker: Worker) -> ActorProcess:
        options = dict(
            num_cpus=self._cpus, num_gpus=self._gpus, resources={f"node:{worker.host}": 0.001}
        )
        env = dict(self._env, HOROVOD_HOSTNAME=worker.host, HOROVOD_LOCAL_RANK=str(worker.slot))
        if self._gpus:  # scripts choose a GPU by local rank
            count = int(_resources_by_host("GPU")[worker.host])
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(count)))
        return ActorProcess(worker, options, env, function)


def _announce(text: str) -> None:
    print(f"hvd_tf: {text}", file=sys.stderr, flush=True)
