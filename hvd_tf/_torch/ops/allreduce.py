"""Combining every rank's tensor, element by element. The mean is the default."""

from typing import Any, Callable, List, Optional, Sequence

import torch

from hvd_tf._core import reductions
from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.ops.operation import Operation, only
from hvd_tf._torch.ops.reduction import Reduction


def allreduce(
    tensor: torch.Tensor,
    average: Optional[bool] = None,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> torch.Tensor:
    """``postscale_factor * op(prescale_factor * tensor)`` over all ranks. Differentiable."""
    op = reductions.choose(op, average)
    return Reduction(name, op, prescale_factor, postscale_factor, process_set).run(
        [tensor], compression
    )[0]


def grouped_allreduce(
    tensors: Sequence[torch.Tensor],
    average: Optional[bool] = None,
    name: Optional[str] = None,
    compression: Any = Compression.none,
    op: Optional[int] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> List[torch.Tensor]:
    """``allreduce`` of a list, as one request. Dtypes may be mixed."""
    op = reductions.choose(op, average)
    return Reduction(name, op, prescale_factor, postscale_factor, process_set).run(
        list(tensors), compression
    )


def _forms(in_place: bool, blocks: bool, suffix: str) -> Any:
    """A function for one tensor and one for a group. These six differ in nothing else."""

    def finish(operation: Operation) -> Any:
        return operation.result() if blocks else operation.handle()

    def single(
        tensor: torch.Tensor,
        average: Optional[bool] = None,
        name: Optional[str] = None,
        op: Optional[int] = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: Any = global_process_set,
    ) -> Any:
        how = Reduction(
            name, reductions.choose(op, average), prescale_factor, postscale_factor, process_set
        )
        return finish(how.start([tensor], in_place=in_place, inline_progress=blocks).then(only))

    def grouped(
        tensors: Sequence[torch.Tensor],
        average: Optional[bool] = None,
        name: Optional[str] = None,
        op: Optional[int] = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: Any = global_process_set,
    ) -> Any:
        how = Reduction(
            name, reductions.choose(op, average), prescale_factor, postscale_factor, process_set
        )
        return finish(
            how.start(list(tensors), in_place=in_place, inline_progress=blocks).then(tuple)
        )

    single.__name__ = single.__qualname__ = f"allreduce{suffix}"
    grouped.__name__ = grouped.__qualname__ = f"grouped_allreduce{suffix}"
    return single, grouped


allreduce_, grouped_allreduce_ = _forms(True, True, "_")
allreduce_async, grouped_allreduce_async = _forms(False, False, "_async")
allreduce_async_, grouped_allreduce_async_ = _forms(True, False, "_async_")


def sparse_allreduce_async(
    tensor: torch.Tensor, name: Optional[str], op: int, process_set: Any = global_process_set
) -> Callable[[], torch.Tensor]:
    """Gathers the entries of a sparse COO tensor. Call the result to wait for them."""
    return start_sparse(tensor, name, op, process_set).result


def start_sparse(tensor: torch.Tensor, name: Optional[str], op: int, process_set: Any) -> Operation:
    if not getattr(tensor, "is_sparse", False):
        raise ValueError(f"Expected a sparse COO tensor, not {tensor!r:.200}.")
    op = reductions.choose(op)
    if op not in (reductions.Sum, reductions.Average):
        raise ValueError(f"Sparse tensors take Sum or Average, not {reductions.NAMES[op]}.")

    def rebuild(parts: List[torch.Tensor]) -> torch.Tensor:
        indices, values = parts
        values = values / process_set.size() if op == reductions.Average else values
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)

    parts = [tensor._indices().t(), tensor._values()]
    labels = [f"op {reductions.NAMES[op]}", f"shape {list(tensor.shape)}"]
    return Operation(library.ALLGATHER, parts, name, process_set, labels=labels).then(rebuild)
