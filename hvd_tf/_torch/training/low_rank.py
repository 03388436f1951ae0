"""``Compression.low_rank`` in PyTorch's ops. ``_core/training/low_rank.py`` has the method."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import torch

from hvd_tf._core.training import low_rank
from hvd_tf._torch.ops import allreduce, memory
from hvd_tf._torch.ops.reduction import Reduction


def _orthonormalize(factor: torch.Tensor) -> torch.Tensor:
    """In float64, so that processors which round differently still agree, as a rule."""
    return torch.linalg.qr(factor.double())[0].to(factor.dtype)


_ALGEBRA = low_rank.Algebra(torch.mm, lambda a, b: a.T @ b, lambda a, b: a @ b.T, _orthonormalize)


class _Memory(NamedTuple):
    error: torch.Tensor  # without any loss scale
    guess: torch.Tensor


class ErrorFeedback:
    """Reduces one tensor for each of some parameters, and keeps what it has not sent."""

    def __init__(self, compression: low_rank.LowRank) -> None:
        self._compression = compression
        self._memories: Dict[int, _Memory] = {}  # by the id of a parameter

    def forget(self, parameters: Optional[Sequence[torch.Tensor]] = None) -> None:
        for key in list(self._memories if parameters is None else map(id, parameters)):
            self._memories.pop(key, None)

    def _memory_of(self, key: int, tensor: torch.Tensor) -> Optional[_Memory]:
        """None for a tensor that travels whole."""
        shape = self._compression.matrix_shape(tensor.shape) if tensor.is_floating_point() else None
        if shape is None:
            return None
        like: Any = dict(device=tensor.device, dtype=torch.promote_types(tensor.dtype, torch.float))
        known = self._memories.get(key)
        if known is None or known.error.shape != shape:
            shapes = shape, (shape[1], self._compression.rank)
            return _Memory._make(torch.zeros(each, **like) for each in shapes)
        return _Memory._make(each.to(**like) for each in known)

    def reduce(
        self,
        tensors: Sequence[torch.Tensor],
        parameters: Sequence[torch.Tensor],
        reduce: Callable[[List[Any], str], List[Any]],
        loss_scale: float = 1.0,
        others: Sequence[torch.Tensor] = (),
    ) -> List[torch.Tensor]:
        """``others`` are the values of the step's gradients that were reduced in another way.

        A loss scaler skips the whole step if any of it is not finite, so then no memory changes.
        """
        found = enumerate(map(self._memory_of, map(id, parameters), tensors))
        memories = {i: each for i, each in found if each is not None}
        whole = [i for i in range(len(tensors)) if i not in memories]
        matrices = [
            error.add(tensors[i].reshape(error.shape), alpha=1 / loss_scale)
            for i, (error, _) in memories.items()
        ]
        guesses = [_usable(each.guess) for each in memories.values()]
        # Autocast would multiply in 16 bits.
        with torch.autocast("cuda" if tensors[0].is_cuda else "cpu", enabled=False):
            factors, reduced = low_rank.factorize(
                matrices, guesses, [tensors[i] for i in whole], reduce, _ALGEBRA
            )
            results, checked = dict(zip(whole, reduced)), [*reduced, *others]
            for i, (basis, _, right) in zip(memories, factors):
                right = right * loss_scale
                results[i] = (basis @ right.T).view(tensors[i].shape).to(tensors[i].dtype)
                # Only the cast to a narrower type can overflow where the factor does not.
                checked.append(right if tensors[i].dtype == right.dtype else results[i])
        flags = [each.isfinite().all().to(tensors[0].device) for each in checked]
        if memories and torch.stack(flags).all():
            for i, matrix, (basis, own, right) in zip(memories, matrices, factors):
                error = matrix.addmm_(basis, own.T, alpha=-1)
                self._memories[id(parameters[i])] = _Memory(error, right)
        return [results[i] for i in range(len(tensors))]


def _usable(guess: torch.Tensor) -> torch.Tensor:
    """Only the directions of its columns matter, and their lengths must not shrink step by step."""
    lengths = guess.abs().amax(0)
    first = torch.from_numpy(low_rank.first_guess(*guess.shape)).to(guess)
    return torch.where(lengths > 1e-30, guess / lengths, first)


def allreduce_all(
    tensors: Sequence[torch.Tensor], how: Reduction, labels: Sequence[str]
) -> List[Any]:
    """One request for the tensors on the CPU, and one for those on the GPU."""
    results: Dict[int, Any] = {}
    for group in memory.by_device(tensors):
        reduced = allreduce.start(group, how, labels=labels, inline_progress=True).result()
        results.update(zip(map(id, group), reduced))
    return [results[id(tensor)] for tensor in tensors]
