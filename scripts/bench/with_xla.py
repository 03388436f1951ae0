"""The suites for collectives inside XLA."""

from typing import Any, List

import cases
import numpy as np
from against_others import KEPT_HEAP
from contest import Contender, hold, print_table
from harness.hosts import Link
from on_links import on_link
from series import Series


def contender(case: str, is_compiled: bool, layout: Any = 2, **env: str) -> Contender:
    # Compiling a collective changes malloc's thresholds, so all get them.
    return Contender("xla_steps.py", [case, str(int(is_compiled))], layout, {**KEPT_HEAP, **env})


def xla(options: Any) -> None:
    rows = []
    for title, case, ranks in [
        (cases.RESNET, "gradients", 2),
        ("A Keras step, one process", "training", 1),
        ("A Keras step, two ranks", "training", 2),
    ]:
        both = {str(x): contender(case, x, ranks) for x in (False, True)}
        outside, inside = (each["step"] for each in hold(both, options.rounds).values())
        rows.append([title, outside, inside, outside / inside])
    print_table("XLA", ["Case", "Uncompiled", "Compiled", "Times as fast"], rows)


def xla_overlap(options: Any) -> None:
    header = ["Gbit/s", "Computing", "On the link", "The step", "Times the longer of the two"]
    rows = [overlap(str(count), options.rounds) for count in cases.BACKWARD_ROWS]
    print_table("A compiled backward pass on 2 hosts, 2.5 ms", header, rows)


def overlap(rows: str, rounds: int) -> List[float]:
    """On the link whose rate makes the gradients take as long as the backward pass does."""
    alone = {"alone": contender("alone", True, BACKWARD_ROWS=rows)}
    trial: Any = hold(alone, 5)["alone"]["step"]
    on_the_link = min(trial.rounds)
    link = Link(8000 * cases.total_bytes(cases.BACKWARD_SHAPES) / on_the_link, 0.0025)
    linked = on_link({"linked": contender("backward", True, "1+1", BACKWARD_ROWS=rows)}, link)
    times: Any = hold({**alone, **linked}, rounds)
    computing, step = times["alone"]["step"], times["linked"]["step"]
    longer = Series(np.maximum(computing.rounds, on_the_link))
    return [link.bits_per_second / 1e9, computing, on_the_link, step, step / longer]
