"""Sending each rank its own rows."""

import ctypes
import numbers
from typing import Any, List, Optional, Sequence

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation


class Swap:
    """One alltoall's splits: those to send and, once it is over, those received."""

    def __init__(self, splits: Any, name: Optional[str], process_set: Any) -> None:
        id_of(process_set)
        self._name, self._process_set = name, process_set
        self._device = getattr(splits, "device", "cpu")
        self._received = (ctypes.c_int32 * process_set.size())()
        self._fields: Any = dict(answer=self._received)
        if splits is not None:
            counts = splits.tolist() if hasattr(splits, "tolist") else splits
            is_list = isinstance(counts, (list, tuple)) and len(counts) > 0
            if not is_list or not all(
                isinstance(n, numbers.Integral) and abs(int(n)) < 2**31 for n in counts
            ):
                raise ValueError(f"splits must list an int32 for each rank, not {splits!r}.")
            self._fields.update(
                splits=(ctypes.c_int32 * len(counts))(*counts), split_count=len(counts)
            )

    def start(self, tensors: Tensors, inline_progress: bool = False) -> Operation:
        return Operation(
            library.ALLTOALL,
            tensors,
            self._name,
            self._process_set,
            inline_progress=inline_progress,
            **self._fields,
        )

    def with_splits(self, results: List[torch.Tensor]) -> Any:
        return results[0], torch.tensor(list(self._received), dtype=torch.int32).to(self._device)

    def backward(self, first_rows: Sequence[int], inputs: Tensors, grads: Tensors) -> Tensors:
        name = autograd.gradient_name(self._name)
        sent, _ = alltoall(grads[0], list(self._received), name, self._process_set)
        return [torch.cat([sent, sent.new_zeros(len(inputs[0]) - len(sent), *sent.shape[1:])])]


def alltoall(
    tensor: torch.Tensor,
    splits: Any = None,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> Any:
    """Sends consecutive blocks of rows to the members, and returns those received, in rank order.

    ``splits`` gives the rows of each block. With it, the result is ``(rows, received_splits)``.
    """
    swap = Swap(splits, name, process_set)
    results = autograd.run(lambda xs: swap.start(xs, True), swap.backward, [tensor])
    return results[0] if splits is None else swap.with_splits(results)


def alltoall_async(
    tensor: torch.Tensor,
    splits: Any = None,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> int:
    """Its result is always the pair."""
    swap = Swap(splits, name, process_set)
    return swap.start([tensor]).then(swap.with_splits).handle()
