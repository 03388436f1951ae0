"""Ends a race in the standalone Keras' optimizers, which the ranks would decide differently.

Their updates add to ``iterations`` and read it, in no order. Adam's bias correction is then a step
ahead on some ranks and not on others.
"""

import contextlib
from typing import Any, Iterator, List


@contextlib.contextmanager
def read_before_counted(graph: Any) -> Iterator[None]:
    """Each increment that is built meanwhile waits for the reads that do not wait for it."""
    known = len(graph.get_operations())
    yield
    built = graph.get_operations()[known:]
    for increment in built:
        if (
            increment.type in ("AssignAdd", "AssignAddVariableOp")
            and increment.inputs[1].shape == []
        ):
            later = _followers(increment, built)
            readers = set(_readers(increment.inputs[0]))
            increment._add_control_inputs([x for x in built if x in readers and x not in later])


def _readers(variable: Any) -> Iterator[Any]:
    """The identity of a reference variable shares its memory, so its own consumers read too."""
    for op in variable.consumers():
        yield from _readers(op.outputs[0]) if op.type == "Identity" else [op]


def _followers(first: Any, built: List[Any]) -> Any:
    found = {first}
    for op in built:
        if not found.isdisjoint([*op.control_inputs, *(each.op for each in op.inputs)]):
            found.add(op)
    return found
