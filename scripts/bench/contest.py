"""Launches contenders in turn, several times over, and takes medians."""

import json
import re
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence

import numpy as np
from cases import CHAIN
from harness.hosts import NAMES, Link
from harness.launch import ROOT, TESTS, Hvdrun, Launch, ranks_per_host

FOLDER = Path(__file__).parent
SEARCH_PATH = f"{ROOT}:{TESTS}:{FOLDER}"
Figures = Dict[str, float]


class Contender(NamedTuple):
    program: str
    arguments: Sequence[str]
    layout: Any = 2  # as in the tests; None to start without mpirun
    env: Dict[str, str] = {}
    link: Optional[Link] = None
    is_elastic: bool = False


def launch(contender: Contender) -> Figures:
    arguments = [FOLDER / contender.program, *contender.arguments]
    env = {"PYTHONPATH": SEARCH_PATH, **contender.env}
    if contender.layout is None:
        job: Launch = Hvdrun(1, arguments, env, command=[sys.executable])
    elif contender.is_elastic:
        counts = ranks_per_host(contender.layout)
        hosts = ",".join(map("{}:{}".format, NAMES if counts[1:] else ["localhost"], counts))
        flags = ["-np", sum(counts), "--min-np", sum(counts), "-H", hosts, sys.executable]
        job = Hvdrun(contender.layout, [*flags, *arguments], env, link=contender.link)
    else:
        job = Launch(contender.layout, arguments, env, link=contender.link)
    with job:
        if job.wait(1800) != 0:
            sys.exit(f"{contender} failed:\n{job.output[-6000:]}")
        return json.loads(re.findall(r"figures: (\{.*\})", job.output)[0])


def hold(contenders: Dict[str, Contender], launches: int) -> Dict[str, Figures]:
    runs: Dict[str, List[Figures]] = {name: [] for name in contenders}
    for _ in range(launches):
        for name, contender in contenders.items():
            start = time.monotonic()
            runs[name].append(launch(contender))
            times = [f"{ms:.3g}" for case, ms in runs[name][-1].items() if ": " not in case]
            print(f"{name} ({time.monotonic() - start:.0f} s):", *times, file=sys.stderr)
    return {
        name: {case: median(run[case] for run in each) for case in each[0]}
        for name, each in runs.items()
    }


def geometric_mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))


def mean_row(rows: Sequence[Sequence[Any]]) -> List[Any]:
    """For rows that end in two ratios. The chain's are so large that they would inflate it."""
    rows = [row for row in rows if row[0] != CHAIN]
    means = [geometric_mean(row[column] for row in rows) for column in (-2, -1)]
    return ["Geometric mean, without the chain", *[""] * (len(rows[0]) - 3), *means]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return value
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    rule = ["---" if isinstance(value, str) else "--:" for value in rows[0]]
    lines = [" | ".join(map(cell, row)) for row in [header, rule, *rows]]
    print(f"\n### {title}\n", *(f"| {line} |" for line in lines), sep="\n", flush=True)
