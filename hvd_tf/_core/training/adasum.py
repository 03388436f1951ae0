"""An optimizer's step under ``op=Adasum``, for any framework."""

import contextlib
from typing import Any, Callable, ContextManager, List, Sequence, Tuple


def step(
    weights: Sequence[Any],
    local_step: Callable[[], Any],
    combine: Callable[[List[Any]], Sequence[Any]],
    copy: Callable[[Any], Any],
    assign: Callable[[Any, Any], Any],
    after: Callable[[List[Any]], ContextManager[Any]] = contextlib.nullcontext,
) -> Tuple[Any, List[Any]]:
    """Each rank takes its own step, and the ranks then combine the changes of their weights.

    ``combine`` is the Adasum allreduce of a list. ``copy(weight)`` gives a value that later updates
    leave alone. ``after`` orders the phases where program order does not, as in a graph.
    Returns the results of ``local_step()`` and of each ``assign(weight, value)``.
    """
    before = [copy(weight) for weight in weights]
    with after(before):
        result = local_step()
    with after([result]):
        changes = combine([copy(weight) - start for weight, start in zip(weights, before)])
        return result, [assign(w, start + dx) for w, start, dx in zip(weights, before, changes)]
