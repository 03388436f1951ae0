"""The reduction ops, numbered as in Horovod and in the engine's header."""

import warnings
from typing import Optional, Tuple

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5

NAMES = {
    Average: "Average",
    Sum: "Sum",
    Adasum: "Adasum",
    Min: "Min",
    Max: "Max",
    Product: "Product",
}


def predivided(op: int, factor: float) -> Tuple[float, float]:
    """The prescale and postscale factors that an optimizer's predivide factor stands for."""
    if not factor > 0:
        raise ValueError(f"gradient_predivide_factor must be positive, not {factor!r}.")
    if factor != 1 and op != Average:
        raise ValueError(f"gradient_predivide_factor={factor} needs op=Average, not {NAMES[op]}.")
    return 1 / factor, factor


def choose(op: Optional[int], average: Optional[bool] = None) -> int:
    """The op that a call means by its ``op`` and its older ``average`` argument."""
    if average is not None:
        if op is not None:
            raise ValueError(f"Pass op or average, not both: got op={op!r}, average={average!r}.")
        warnings.warn(
            "average= is deprecated; use op=hvd.Average or op=hvd.Sum.",
            DeprecationWarning,
            stacklevel=3,
        )
        return Average if average else Sum
    if op is None:
        return Average
    if op not in NAMES:
        raise ValueError(f"op must be one of hvd.{', hvd.'.join(NAMES.values())}, not {op!r}.")
    return op
