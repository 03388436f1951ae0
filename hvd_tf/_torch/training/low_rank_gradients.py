"""Reduces an optimizer's dense gradients with ``Compression.low_rank``."""

from typing import Any, List, Sequence

import torch

from hvd_tf._core.training.low_rank import LowRank
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training import scaler
from hvd_tf._torch.training.low_rank import ErrorFeedback, allreduce_all
from hvd_tf._torch.training.replica import Replica


class LowRankGradients:
    """It must see each gradient exactly once, so none can leave during the backward pass."""

    def __init__(self, compression: LowRank, replica: Replica) -> None:
        self._feedback, self._replica = ErrorFeedback(compression), replica
        scaler.note_scaling()

    def forget_errors(self) -> None:
        self._feedback.forget()

    def reduce(
        self, dense: Sequence[Any], sparse_grads: Sequence[torch.Tensor], options: ReductionOptions
    ) -> List[torch.Tensor]:
        """The gradients of the ``dense`` parameters. The step's sparse ones are reduced already."""
        if not dense:
            return []

        def allreduce(tensors: List[Any], what: str) -> List[Any]:
            how = Reduction.of(options, self._replica.identity.key(what))
            return allreduce_all(tensors, how, [str(options.low_rank)])

        own_scaler = self._replica.scaler() or scaler.latest()
        return self._feedback.reduce(
            [parameter.grad.to_dense() for parameter in dense],
            dense,
            allreduce,
            own_scaler.get_scale() if own_scaler else 1,
            [grad._values() for grad in sparse_grads],
        )
