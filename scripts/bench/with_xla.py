"""The suite for collectives inside XLA."""

from typing import Any

from against_others import KEPT_HEAP
from cases import RESNET
from contest import Contender, hold, print_table


def xla(options: Any) -> None:
    # Compiling a collective changes malloc's thresholds, so one process gets them too.
    contenders = {
        "gradients": Contender("xla_steps.py", ["gradients"]),
        "One process": Contender("xla_steps.py", ["training"], 1, KEPT_HEAP),
        "Two ranks": Contender("xla_steps.py", ["training"], 2, KEPT_HEAP),
    }
    times = hold(contenders, options.launches)
    outside, inside = times.pop("gradients").values()
    print_table(
        "XLA: allreduce",
        ["Case", "Outside XLA", "Inside", "Times as long"],
        [[RESNET, outside, inside, inside / outside]],
    )
    gains = {name: each["uncompiled"] / each["compiled"] for name, each in times.items()}
    print_table(
        "XLA: a Keras training step",
        ["Job", "Uncompiled", "Compiled", "Times as fast", "Share of one process's gain"],
        [
            [name, *each.values(), gains[name], (gains[name] - 1) / (gains["One process"] - 1)]
            for name, each in times.items()
        ],
    )
