"""Launches the contenders in turn, several times over, and prints a table of medians."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Dict, List

import numpy as np

HOROVOD = {
    "defaults": {},
    "cycle 0": {"HOROVOD_CYCLE_TIME": "0"},
    "cycle 0, no fusion": {"HOROVOD_CYCLE_TIME": "0", "HOROVOD_FUSION_THRESHOLD": "0"},
    "cycle 0.1, fusion 2 MB": {"HOROVOD_CYCLE_TIME": "0.1", "HOROVOD_FUSION_THRESHOLD": "2000000"},
}
Times = Dict[str, float]


def launch(module: str, settings: Dict[str, str], ranks: int, cases: List[str]) -> Times:
    command = ["mpirun", "-np", str(ranks), "--bind-to", "none", "--oversubscribe"]
    command += ["--allow-run-as-root", "--timeout", "600"]
    command += [sys.executable, str(Path(__file__).with_name("measure.py")), module, *cases]
    environment = {**os.environ, "HOROVOD_CACHE_CAPACITY": "8192", **settings}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{module} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def report(times: Dict[str, Times]) -> None:
    print(
        "| Case | hvd_tf | Horovod, defaults | Horovod, best | Its setting | No communication "
        "| Ratio to defaults | Ratio to best |"
    )
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    over_defaults, over_best = [], []
    for case, ours in times["hvd_tf"].items():
        best, setting = min((times[setting][case], setting) for setting in HOROVOD)
        over_defaults.append(times["defaults"][case] / ours)
        over_best.append(best / ours)
        print(
            f"| {case} | {ours:.3g} | {times['defaults'][case]:.3g} | {best:.3g} | {setting} "
            f"| {times['none'][case]:.3g} | {over_defaults[-1]:.1f} | {over_best[-1]:.2f} |"
        )
    means = np.exp(np.log([over_defaults, over_best]).mean(axis=1))
    print(f"| Geometric mean | | | | | | {means[0]:.1f} | {means[1]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5, help="for each contender")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("cases", nargs="*", help="rows of the table; all by default")
    arguments = parser.parse_args()
    contenders = {"hvd_tf": ("hvd_tf", {}), "none": ("none", {})}
    contenders.update({name: ("horovod.tensorflow", env) for name, env in HOROVOD.items()})

    runs: Dict[str, List[Times]] = {name: [] for name in contenders}
    for _ in range(arguments.launches):
        for name, (module, settings) in contenders.items():
            runs[name].append(launch(module, settings, arguments.ranks, arguments.cases))
            print(f"{name}:", *(f"{ms:.3g}" for ms in runs[name][-1].values()), file=sys.stderr)
    print(f"Milliseconds per sess.run at {arguments.ranks} ranks; ratios are times as fast.\n")
    report(
        {
            name: {case: median(run[case] for run in launches) for case in launches[0]}
            for name, launches in runs.items()
        }
    )


if __name__ == "__main__":
    main()
