"""Checks that every rank still holds the same model."""

from typing import Any

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._core.training import replicas
from hvd_tf._torch import compat
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.training import checksums
from hvd_tf._torch.training.state import named_tensors


@compat.eager
def check_replicas(params: Any, process_set: ProcessSet = global_process_set) -> None:
    """Checks that every rank holds the same tensors. Eight bytes travel for each.

    Args:
        params: A module, for its trainable parameters, or what ``broadcast_parameters`` takes.
        process_set: The ranks that take part.

    Raises:
        RuntimeError: On every rank, if a tensor differs. It names the tensors and the ranks.
        ValueError: There are no tensors.

    Example:
        >>> hvd.check_replicas(model)
    """
    if isinstance(params, torch.nn.Module):
        params = [pair for pair in params.named_parameters() if pair[1].requires_grad]
    pairs = named_tensors(params)
    if not pairs:
        raise ValueError("check_replicas has no tensors.")
    names = [name for name, _ in pairs]
    mine = checksums.of([tensor for _, tensor in pairs])[None]
    (sums,) = Operation(
        library.ALLGATHER, [mine], "check_replicas", process_set, labels=names, needs_everyone=True
    ).result()
    problem = replicas.describe(sums.numpy(), process_set.ranks, names)
    if problem:
        raise RuntimeError(problem)
