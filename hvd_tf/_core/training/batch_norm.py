"""Combines the ranks' batch-norm statistics into those of the whole batch.

It uses only arithmetic operators, so it takes any framework's tensors and stays differentiable.
"""

from typing import Any, Callable, List, NamedTuple, Sequence


class Moments(NamedTuple):
    """Three float64 tensors of one shape, with an element for each channel."""

    examples: Any
    mean: Any
    variance: Any  # biased: the sum of squares is divided by `examples`


def combine(
    local: Moments,
    sum_over_ranks: Callable[[List[Any]], Sequence[Any]],
    at_least: Callable[[Any, float], Any],
) -> Moments:
    """The moments of all ranks' examples together. Each rank weighs as much as it has examples.

    ``at_least`` is the framework's elementwise maximum. The tensors must be float64, because the
    variance is found as E[x^2] - E[x]^2, which loses most digits when the mean is large.
    """
    examples, mean, variance = local
    total, first, second = sum_over_ranks(
        [examples, examples * mean, examples * (variance + mean * mean)]
    )
    divisor = at_least(total, 1.0)  # so that a batch that is empty on every rank gives zeros
    mean = first / divisor
    return Moments(total, mean, at_least(second / divisor - mean * mean, 0.0))
