"""The options of one allreduce or reducescatter, as one value."""

from typing import Any, NamedTuple, Optional, Sequence

import torch

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch.ops.operation import Operation


class Reduction(NamedTuple):
    name: Optional[str]
    op: int
    process_set: Any
    prescale: float = 1.0
    postscale: float = 1.0
    wire: int = -1  # the engine's code of the dtype in which floats travel, or -1 for their own

    @classmethod
    def of(cls, options: ReductionOptions, name: Optional[str], wire: int = -1) -> "Reduction":
        return cls(name, options.op, options.process_set, options.prescale, options.postscale, wire)

    def start(self, kind: int, tensors: Sequence[torch.Tensor], **options: Any) -> Operation:
        return Operation(
            kind,
            tensors,
            self.name,
            self.process_set,
            reduction=self.op,
            prescale=self.prescale,
            postscale=self.postscale,
            wire=self.wire,
            **options,
        )
