"""Reserves a job's share of the cluster, and says what is missing when that fails."""

import sys
from typing import Any, Dict, List, NamedTuple, Optional

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_NOTICE_SECONDS = 5


class Demand(NamedTuple):
    workers: int
    per_host: Optional[int]  # None for wherever they fit
    cpus: float
    gpus: float

    def __str__(self) -> str:
        where = ""
        if self.per_host:
            where = f" ({self.per_host} on each of {self.workers // self.per_host} hosts)"
        return f"{self.workers} workers{where}, each with {_amounts(self.bundle(1))}"

    def bundle(self, workers: int) -> Dict[str, float]:
        each = {"CPU": self.cpus, "GPU": self.gpus}
        return {name: amount * workers for name, amount in each.items() if amount}


def _amounts(resources: Dict[str, float]) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


class Placement:
    def __init__(self, demand: Demand, may_inherit: bool) -> None:
        self._demand = demand
        self._inherited = ray.util.get_current_placement_group() if may_inherit else None
        per_bundle = demand.per_host or 1
        self._group = self._inherited or ray.util.placement_group(
            [demand.bundle(per_bundle)] * (demand.workers // per_bundle),
            "STRICT_SPREAD" if demand.per_host else "PACK",
        )

    def wait(self, seconds: float) -> None:
        if self._inherited:
            needs = self._demand.bundle(1).items()
            fits = [min(b.get(k, 0) // v for k, v in needs) for b in self._group.bundle_specs]
            if sum(fits) < self._demand.workers:
                raise ValueError(self.shortage())
            return
        ready = [self._group.ready()]
        if seconds > _NOTICE_SECONDS and not ray.wait(ready, timeout=_NOTICE_SECONDS)[0]:
            print(f"hvd_tf: waiting for up to {seconds:g} s. {self.shortage()}", file=sys.stderr)
            seconds -= _NOTICE_SECONDS
        if not ray.wait(ready, timeout=seconds)[0]:
            raise TimeoutError(self.shortage())

    def shortage(self) -> str:
        if self._inherited:
            return (
                f"Asked for {self._demand}, inside a placement group whose bundles are "
                f"{self._group.bundle_specs}, some of which the caller may be using. In Tune, "
                "reserve more with get_tune_resources."
            )
        hosts = [_amounts(node["Resources"]) for node in ray.nodes() if node["Alive"]]
        kinds = "; ".join(f"{hosts.count(each)} with {each}" for each in sorted(set(hosts)))
        return (
            f"Asked for {self._demand}. The cluster's hosts are: {kinds}. "
            f"Of these, {_amounts(ray.available_resources())} are free."
        )

    def actor_options(self) -> List[Dict[str, Any]]:
        demand = self._demand
        bundles = [
            -1 if self._inherited else i // (demand.per_host or 1) for i in range(demand.workers)
        ]
        return [
            dict(
                num_cpus=demand.cpus,
                num_gpus=demand.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle, False),
            )
            for bundle in bundles
        ]

    def release(self) -> None:
        if not self._inherited:
            ray.util.remove_placement_group(self._group)
