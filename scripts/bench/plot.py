"""Draws the results of the benchmarks."""

from pathlib import Path
from typing import Any, Dict, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

matplotlib.rcParams["svg.fonttype"] = "none"  # text stays text, which keeps the files small


def curves(runs: Dict[str, Any], target: float, path: Path) -> None:
    """Each job has a curve for each seed, which is a list of seconds and accuracies."""
    figure = Figure(figsize=(8, 4), tight_layout=True)
    axes = figure.subplots()
    for number, (name, seeds) in enumerate(runs.items()):
        style = f"C{number}" + ("--" if "no link" in name else "-")
        for points in seeds:
            seconds, accuracies = np.transpose(points)
            (line,) = axes.plot(seconds, 100 * accuracies, style, linewidth=0.9)
        line.set_label(name)
    axes.axhline(100 * target, color="#8a94a0", linewidth=0.7)
    axes.set(xlabel="Seconds of training", ylabel="Test accuracy in %", xlim=0, ylim=(72, None))
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def ratios(rows: Sequence[Sequence[Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 0.42 * len(rows) + 1), tight_layout=True)
    axes = figure.subplots()
    places = np.arange(len(rows))
    bars = [(-2, -0.2, "#9db8d9", "its defaults"), (-1, 0.2, "#1f4e8c", "its best setting")]
    for column, shift, color, label in bars:
        widths = [row[column] - 1 for row in rows]
        drawn = axes.barh(places + shift, widths, 0.4, left=1, color=color, label=label)
        axes.bar_label(drawn, [f"{row[column]:.1f}" for row in rows], padding=2, fontsize=8)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(places, [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as Horovod")
    axes.legend(title="Horovod with", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
