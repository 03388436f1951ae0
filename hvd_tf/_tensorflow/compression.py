"""Sending floats with fewer bits."""

from typing import Any, Tuple

from hvd_tf._core.compression import Compressor, NoneCompressor
from hvd_tf._core.training.low_rank import LowRank
from hvd_tf._tensorflow.compat import tf


class CastingCompressor(Compressor):
    """Sends floats as ``wire``. Collectives skip these methods: the engine casts as it copies."""

    wire: str

    @classmethod
    def compress(cls, tensor: Any) -> Tuple[Any, Any]:
        dtype = tensor.dtype.base_dtype
        return (tf.cast(tensor, cls.wire) if dtype.is_floating else tensor), dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx) if ctx.is_floating else tensor


class FP16Compressor(CastingCompressor):
    wire = "float16"


class BF16Compressor(CastingCompressor):
    wire = "bfloat16"


class Compression:
    """Values for ``compression=``: ``none``, or ``fp16`` or ``bf16`` to send floats in 16 bits.

    ``DistributedOptimizer`` also takes ``low_rank(rank)``, which sends far fewer bytes. Any object
    with ``compress(tensor) -> (tensor, context)`` and ``decompress(tensor, context)`` will do too.

    Example::

        hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.fp16)
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    low_rank = LowRank
