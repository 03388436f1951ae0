"""A figure that keeps the rounds behind it, so that ratios are taken round by round."""

from typing import Any, Iterable, Sequence

import numpy as np


class Series(float):
    """Its value is the median. The quotient of two series prints with its quartiles."""

    rounds: np.ndarray
    shows_quartiles: bool

    def __new__(cls, rounds: Any, shows_quartiles: bool = False) -> "Series":
        series = super().__new__(cls, np.median(rounds))
        series.rounds, series.shows_quartiles = np.asarray(rounds, np.float64), shows_quartiles
        return series

    def __truediv__(self, other: Any) -> float:
        return ratio(self, other) if isinstance(other, Series) else float(self) / other


def ratio(above: float, below: float) -> Series:
    """Round by round. A plain number, such as a limit, stands for itself in each."""
    first, second = (x.rounds if isinstance(x, Series) else x for x in (above, below))
    return Series(first / second, shows_quartiles=True)


def pooled(launches: Iterable[Any]) -> Series:
    return Series(np.concatenate([each.rounds for each in launches]))


def geometric_mean(ratios: Iterable[Any]) -> float:
    logs = np.log([each.rounds for each in ratios])
    return Series(np.exp(logs.mean(axis=0)), shows_quartiles=True)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    rule = ["---" if isinstance(value, str) else "--:" for value in rows[0]]
    lines = [" | ".join(map(_cell, row)) for row in [header, rule, *rows]]
    print(f"\n### {title}\n", *(f"| {line} |" for line in lines), sep="\n", flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Series) and value.shows_quartiles:
        return "{} ({}–{})".format(*map(_cell, np.percentile(value.rounds, [50, 25, 75])))
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
