"""Sending each rank its own rows."""

import ctypes
import numbers
from typing import Any, List, Optional, Sequence

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set, id_of
from hvd_tf._core.reductions import Sum
from hvd_tf._core.training import collective_gradients
from hvd_tf._torch import compat
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction

_MAX_ROWS = 2**31 - 1  # for one member: the splits are int32, and ctypes would wrap them silently


class _Backward(autograd.Backward):
    def alltoall(self, tensor: Any, splits: Any) -> Any:
        return alltoall(tensor, splits, self.how.name, self.how.process_set)[0]


class Alltoall:
    """One call's splits: those to send and, once it is over, those received."""

    def __init__(self, splits: Any, name: Optional[str], process_set: Any) -> None:
        id_of(process_set)
        self._name, self._process_set = name, process_set
        self._device = splits.device if isinstance(splits, torch.Tensor) else "cpu"
        self._received = (ctypes.c_int32 * process_set.size())()
        self._fields: Any = dict(answer=self._received)
        if splits is not None:
            counts = splits.tolist() if hasattr(splits, "tolist") else splits
            is_list = isinstance(counts, (list, tuple)) and len(counts) > 0
            if not is_list or not all(
                isinstance(n, numbers.Integral) and abs(int(n)) <= _MAX_ROWS for n in counts
            ):
                raise ValueError(f"splits must list an int32 for each rank, not {splits!r}.")
            self._fields.update(
                splits=(ctypes.c_int32 * len(counts))(*counts), split_count=len(counts)
            )

    def start(self, tensors: Tensors, **options: Any) -> Operation:
        if "splits" not in self._fields and getattr(tensors[0], "shape", None):
            rows = len(tensors[0]) // len(self._received)
            if rows > _MAX_ROWS:
                raise ValueError(f"alltoall sends a rank at most {_MAX_ROWS} rows, not {rows}.")
        return Operation(
            library.ALLTOALL, tensors, self._name, self._process_set, **self._fields, **options
        )

    def with_splits(self, results: List[torch.Tensor]) -> Any:
        return results[0], torch.tensor(list(self._received), dtype=torch.int32).to(self._device)

    def backward(self, first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        ops = _Backward(Reduction(self._name, Sum, self._process_set))
        return collective_gradients.alltoall(ops, grads, inputs, list(self._received))


@compat.eager
def alltoall(
    tensor: torch.Tensor,
    splits: Any = None,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends consecutive blocks of rows to the members, and returns those received, in rank order.

    With ``splits``, the result is the pair ``(rows, received_splits)``. A block has fewer than
    2**31 rows. Differentiable.

    Args:
        tensor: A dense tensor, on the CPU or a CUDA GPU.
        splits: The rows for each member, as a list or a tensor. By default, equal blocks.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Raises:
        ValueError: An argument is invalid, or a call of this name is still pending.
        HorovodInternalError: The ranks disagree on dtype or the rows' shape, or one has left.

    Example:
        >>> tokens, counts = hvd.alltoall(tokens, splits=[3, 5])
    """
    call = Alltoall(splits, name, process_set)
    results = autograd.run(lambda xs: call.start(xs, inline_progress=True), call.backward, [tensor])
    return results[0] if splits is None else call.with_splits(results)


@compat.eager
def alltoall_async(
    tensor: torch.Tensor,
    splits: Any = None,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an ``alltoall``, and returns a handle whose result is always the pair.

    The arguments and errors are those of ``alltoall``. ``synchronize`` raises the errors that
    involve other ranks.

    Example:
        >>> handle = hvd.alltoall_async(tokens)
        >>> tokens, counts = hvd.synchronize(handle)
    """
    call = Alltoall(splits, name, process_set)
    return call.start([tensor]).then(call.with_splits).handle()
