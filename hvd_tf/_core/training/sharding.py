"""What the frameworks' sharded optimizers have in common. See docs/sharding.md."""

import ctypes
from typing import Any, Iterable

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import id_of

# A smaller variable stays whole on every rank: its shared state would take a page anyway.
MIN_ELEMENTS = 1024


def own_share(elements: int, process_set: Any) -> slice:
    """The elements of a flattened variable that this rank updates."""
    ends = (ctypes.c_int64 * 2)()
    library.engine().hvdtf_own_share(id_of(process_set), elements, ends)
    return slice(*ends)


def refusal(optimizer_class: type, known: Iterable[str]) -> ValueError:
    """For an optimizer that is not known to update each element on its own."""
    return ValueError(
        f"sharded=True cannot split the update of {optimizer_class.__module__}."
        f"{optimizer_class.__name__}, which may need whole variables. Drop sharded=True, or use "
        f"one of these: {', '.join(sorted(known))}."
    )
