"""The suites for collectives inside XLA."""

from typing import Any

import cases
import numpy as np
from against_others import KEPT_HEAP
from contest import Contender, hold, print_table
from harness.hosts import Link
from on_links import on_link
from series import Series


def contender(case: str, is_compiled: bool, layout: Any = 2) -> Contender:
    # Compiling a collective changes malloc's thresholds, so all get them.
    return Contender("xla_steps.py", [case, str(int(is_compiled))], layout, KEPT_HEAP)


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
    alone = {"no communication": contender("alone", True)}
    trial: Any = hold(alone, 7)["no communication"]["step"]
    seconds = min(trial.rounds) / 1000
    link = Link(8 * cases.total_bytes(cases.BACKWARD_SHAPES) / seconds, 0.0025)
    linked = {"compiled": contender("backward", True, "1+1")}
    linked["uncompiled"] = contender("backward", False, "1+1")
    times = hold({**alone, **on_link(linked, link)}, options.rounds)
    computing: Any = times["no communication"]["step"]
    longer = Series(np.maximum(computing.rounds, seconds * 1000))
    rows = [["the gradients at the link's rate", seconds * 1000, seconds * 1000 / longer]]
    rows += [[name, each["step"], each["step"] / longer] for name, each in times.items()]
    title = f"A compiled backward pass on 2 hosts, {link.bits_per_second / 1e9:.2g} Gbit/s, 2.5 ms"
    print_table(title, ["Step", "ms", "Times the longer part"], rows)
