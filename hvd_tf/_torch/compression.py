"""Sending floats with fewer bits."""

from typing import Any, Callable, List, Sequence, Tuple

import torch

from hvd_tf._core.binding import calls
from hvd_tf._core.compression import Compressor, NoneCompressor
from hvd_tf._core.training.low_rank import LowRank

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(Compressor):
    """Casts floats to float16 and back. Collectives have the engine do so, while it copies."""

    @staticmethod
    def compress(tensor: Any) -> Tuple[Any, Any]:
        return tensor.to(torch.float16) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.to(ctx)


class Compression:
    """Values for ``compression=``: ``none``, and ``fp16``, which sends floats in half precision.

    ``DistributedOptimizer`` also takes ``low_rank(rank)``, which sends far fewer bytes.
    Any object with ``compress(tensor) -> (tensor, ctx)`` and ``decompress(tensor, ctx)`` will do.

    Example:
        >>> optimizer = hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.fp16)
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    low_rank = LowRank


def prepare(
    compression: Any, tensors: Sequence[Any]
) -> Tuple[Sequence[Any], int, Callable[[Any], List[Any]]]:
    """The tensors to send, the engine's dtype for the wire, and what undoes the compression."""
    if compression is Compression.none:
        return tensors, -1, list
    if compression is Compression.fp16:
        return tensors, calls.dtype_code("float16"), list
    pairs = [compression.compress(tensor) for tensor in tensors]
    contexts = [context for _, context in pairs]
    return (
        [x for x, _ in pairs],
        -1,
        lambda results: list(map(compression.decompress, results, contexts)),
    )
