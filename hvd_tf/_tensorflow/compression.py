"""Sending floats with fewer bits."""

from typing import Any, Tuple

from hvd_tf._core.compression import Compressor, NoneCompressor
from hvd_tf._tensorflow.compat import tf


class FP16Compressor(Compressor):
    """Collectives do not call these methods: the engine casts while it copies."""

    @staticmethod
    def compress(tensor: Any) -> Tuple[Any, Any]:
        dtype = tensor.dtype.base_dtype
        return (tf.cast(tensor, tf.float16) if dtype.is_floating else tensor), dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx) if ctx.is_floating else tensor


class Compression:
    """Values for ``compression=``. Any object with the same two methods will do as well."""

    none = NoneCompressor
    fp16 = FP16Compressor
