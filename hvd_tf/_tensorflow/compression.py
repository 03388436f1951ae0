"""Sending floats with fewer bits."""

from typing import Any, Tuple

from hvd_tf._core.compression import Compressor, NoneCompressor
from hvd_tf._tensorflow.compat import tf


class FP16Compressor(Compressor):
    """Sends floats as float16. Collectives skip these methods: the engine casts as it copies."""

    @staticmethod
    def compress(tensor: Any) -> Tuple[Any, Any]:
        dtype = tensor.dtype.base_dtype
        return (tf.cast(tensor, tf.float16) if dtype.is_floating else tensor), dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx) if ctx.is_floating else tensor


class Compression:
    """Values for ``compression=``: ``none``, or ``fp16`` to send floats as float16.

    Any object with ``compress(tensor) -> (tensor, context)`` and ``decompress(tensor, context)``
    will do as well.

    Example::

        hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.fp16)
    """

    none = NoneCompressor
    fp16 = FP16Compressor
