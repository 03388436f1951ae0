"""The compressors that need no framework."""

from typing import Any, Tuple


class Compressor:
    """The interface, which passes tensors through. ``ctx`` is what ``decompress`` must know."""

    @staticmethod
    def compress(tensor: Any) -> Tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class NoneCompressor(Compressor):
    pass
