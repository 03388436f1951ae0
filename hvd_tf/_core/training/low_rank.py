"""PowerSGD (Vogels et al., arXiv 1905.13727), for any framework.

Each rank has a matrix M: its gradient plus the error that earlier steps left unsent. One step of
power iteration, from the last step's Q, gives the ranks a common basis for the columns of M:

    P = orthonormalize(allreduce(M Q))
    Q = allreduce(transpose(M) P)

The result is P transpose(Q). A rank keeps as its error the part of its own M that lies outside the
basis. So errors stay bounded on each rank, and their sum is exactly what has not been applied.
"""

import dataclasses
import functools
import numbers
from typing import Any, Callable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

MIN_GAIN = 2  # a tensor whose factors are not so many times smaller travels whole


@dataclasses.dataclass(frozen=True)
class LowRank:
    """Sends each large gradient as two factors of this rank. See docs/slow-links.md.

    Raises:
        ValueError: ``rank`` is not a positive integer.

    Example::

        hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.low_rank(4))
    """

    rank: int

    def __post_init__(self) -> None:
        if not is_count(self.rank):
            raise ValueError(f"The rank of low_rank must be 1, 2, 3 and so on, not {self.rank!r}.")

    def __repr__(self) -> str:
        return f"low_rank({self.rank})"

    def refusal(self) -> ValueError:
        return ValueError(
            f"Compression.{self} carries each tensor's error from step to step, so only "
            "DistributedOptimizer can take it."
        )

    def compress(self, tensor: Any) -> Any:
        raise self.refusal()

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        raise self.refusal()

    def matrix_shape(self, shape: Sequence[int]) -> Optional[Tuple[int, int]]:
        """The squarest view that cuts between two dimensions, or None if it is to travel whole."""
        views = [(int(np.prod(shape[:i])), int(np.prod(shape[i:]))) for i in range(1, len(shape))]
        rows, columns = min(views, key=sum, default=(0, 0))
        gains = 0 < MIN_GAIN * self.rank * (rows + columns) <= rows * columns
        return (rows, columns) if gains and self.rank <= min(rows, columns) else None


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


@functools.lru_cache(maxsize=256)
def first_guess(columns: int, rank: int) -> np.ndarray:
    """Stands in for a column of Q that is zero: at the start, or after a gradient of zeros."""
    return np.random.RandomState(0).standard_normal((columns, rank)).astype(np.float32)


class Algebra(NamedTuple):
    """What the framework brings."""

    times: Callable[[Any, Any], Any]  # a b
    transposed_times: Callable[[Any, Any], Any]  # transpose(a) b
    times_transposed: Callable[[Any, Any], Any]  # a transpose(b)
    orthonormalize: Callable[[Any], Any]  # the columns. It must not raise for NaN


class Factors(NamedTuple):
    basis: Any  # P
    own: Any  # this rank's part of Q. Its error is M - basis transpose(own)
    reduced: Any  # Q


def factorize(
    matrices: Sequence[Any],
    guesses: Sequence[Any],
    whole: Sequence[Any],
    allreduce: Callable[[List[Any], str], List[Any]],
    algebra: Algebra,
) -> Tuple[List[Factors], List[Any]]:
    """Also reduces the ``whole`` tensors. It calls ``allreduce(tensors, what)`` at most twice."""
    first = allreduce([*map(algebra.times, matrices, guesses), *whole], "left factors")
    bases = list(map(algebra.orthonormalize, first[: len(matrices)]))
    own = list(map(algebra.transposed_times, matrices, bases))
    reduced = own and allreduce(own, "right factors")
    return list(map(Factors, bases, own, reduced)), first[len(matrices) :]
