"""The sharded optimizer's collectives, on flat tensors. A rank owns one share of each."""

import ctypes
import weakref
from typing import Any, List, Sequence

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.training.sharding import own_share
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction


def start_reduce(tensors: Sequence[torch.Tensor], how: Reduction, **options: Any) -> Operation:
    """Its results are this rank's shares of the reduced tensors."""

    def rows(count: int) -> int:
        share = own_share(count, how.process_set)
        return share.stop - share.start

    return how.start(library.REDUCE_SHARES, tensors, output_rows=rows, **options)


def gather(tensors: Sequence[torch.Tensor], name: str, process_set: Any) -> None:
    """Fills in the other ranks' shares."""
    Operation(
        library.GATHER_SHARES, tensors, name, process_set, True, inline_progress=True
    ).result()


def shared_like(
    tensors: Sequence[torch.Tensor], name: str, process_set: Any, labels: Sequence[str]
) -> List[torch.Tensor]:
    """New CPU tensors of zeros, whose memory all ranks of the host share."""
    addresses = (ctypes.c_int64 * len(tensors))()
    Operation(
        library.SHARE_MEMORY, tensors, name, process_set, True, labels, receipt=addresses
    ).result()
    return [_tensor_at(address, like) for address, like in zip(addresses, tensors)]


def _tensor_at(address: int, like: torch.Tensor) -> torch.Tensor:
    owner: Any = (ctypes.c_uint8 * like.nbytes).from_address(address)  # the tensor keeps it alive
    weakref.finalize(owner, library.engine().hvdtf_release_shared, address).atexit = False
    return torch.frombuffer(owner, dtype=like.dtype)
