"""The reduction ops, numbered as in the engine's header and, up to Product, in Horovod."""

import warnings
from typing import Optional

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5
BitwiseAnd = 6
BitwiseOr = 7
BitwiseXor = 8

NAMES = {
    Average: "Average",
    Sum: "Sum",
    Adasum: "Adasum",
    Min: "Min",
    Max: "Max",
    Product: "Product",
    BitwiseAnd: "BitwiseAnd",
    BitwiseOr: "BitwiseOr",
    BitwiseXor: "BitwiseXor",
}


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
