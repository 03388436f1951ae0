"""Checksums of tensors' bits, taken on the tensors' own devices."""

from typing import Sequence

import torch

_WORDS = {1: torch.uint8, 2: torch.int16}  # by an element's size; larger ones are cut into int32
_ROW = 1021  # odd, so that a row of equal words never wraps around to 0


def of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One int64 for each tensor, on the CPU. The host waits once for each device."""
    result = torch.zeros(len(tensors), dtype=torch.int64, device="cpu")
    for device in {tensor.device for tensor in tensors}:
        places = [i for i, tensor in enumerate(tensors) if tensor.device == device]
        result[places] = torch.stack([_checksum(tensors[i]) for i in places]).cpu()
    return result


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Integer sums are exact in any order. Weighting them shows elements that changed places."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    if len(words) > 8 * _ROW:  # the sums of rows and of columns need no copy of a large tensor
        end = len(words) - len(words) % _ROW
        rows = words[:end].view(-1, _ROW)
        words = torch.cat([*(rows.sum(axis, dtype=words.dtype) for axis in (0, 1)), words[end:]])
    weights = torch.arange(1, 2 * len(words) + 1, 2, dtype=torch.int64, device=words.device)
    return (weights * words).sum()
