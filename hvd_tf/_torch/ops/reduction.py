"""What allreduce and reducescatter have in common, and their gradients."""

from typing import Any, List, NamedTuple, Optional, Sequence

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.reductions import NAMES, Adasum, Average, Product, Sum
from hvd_tf._torch import compression
from hvd_tf._torch.ops import autograd
from hvd_tf._torch.ops.autograd import Tensors
from hvd_tf._torch.ops.operation import Operation


class Reduction(NamedTuple):
    name: Optional[str]
    op: int
    prescale: float
    postscale: float
    process_set: Any
    wire: int = -1

    def start(self, tensors: Tensors, kind: int = library.ALLREDUCE, **options: Any) -> Operation:
        if kind == library.REDUCESCATTER and self.op not in (Sum, Average):
            raise HorovodInternalError(f"reducescatter takes Sum or Average, not {NAMES[self.op]}.")
        if kind == library.REDUCESCATTER and any(getattr(x, "ndim", 1) == 0 for x in tensors):
            raise HorovodInternalError("reducescatter: a scalar has no rows to share out.")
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

    def run(
        self,
        tensors: Tensors,
        compressor: Any = compression.Compression.none,
        kind: int = library.ALLREDUCE,
    ) -> List[Any]:
        """Blocks, and takes part in autograd."""
        sent, wire, restore = compression.prepare(compressor, tensors)
        how = self if wire < 0 else self._replace(wire=wire)
        backward = how._allreduce_backward if kind == library.ALLREDUCE else how._scatter_backward
        is_linear = self.op in (Sum, Average, Adasum)
        return restore(
            autograd.run(
                lambda xs: how.start(xs, kind, inline_progress=True), backward, sent, not is_linear
            )
        )

    def _allreduce_backward(
        self, first_rows: Sequence[int], inputs: Tensors, grads: Tensors
    ) -> Tensors:
        again = self._replace(name=autograd.gradient_name(self.name))
        if self.op in (Sum, Average, Adasum):
            return again.run(grads)
        totals = again._replace(op=Sum).run(grads)
        inputs = [x.detach() * self.prescale for x in inputs]
        plain = again._replace(prescale=1, postscale=1)
        slopes = plain._products_of_others(inputs) if self.op == Product else plain._shares(inputs)
        return [total * slope for total, slope in zip(totals, slopes)]

    def _shares(self, inputs: Tensors) -> Tensors:
        """One where this rank holds the extreme. Ties share it, as in ``torch.amax``."""
        holds = [(x == extreme).to(x.dtype) for x, extreme in zip(inputs, self.run(inputs))]
        return [mine / all_ for mine, all_ in zip(holds, self._replace(op=Sum).run(holds))]

    def _products_of_others(self, inputs: Tensors) -> Tensors:
        """Zeros are counted apart, so that nothing is divided by one."""
        zeros = [(x == 0).to(x.dtype) for x in inputs]
        nonzero = [x + zero for x, zero in zip(inputs, zeros)]
        parts = zip(nonzero, zeros, self.run(nonzero), self._replace(op=Sum).run(zeros))
        return [torch.where(count == zero, all_ / x, 0).conj() for x, zero, all_, count in parts]

    def _scatter_backward(
        self, first_rows: Sequence[int], inputs: Tensors, grads: Tensors
    ) -> Tensors:
        """With Horovod's factor, to which scripts are tuned."""
        factor = self.prescale * self.postscale * (self.process_set.size() if self.op == Sum else 1)
        name = autograd.gradient_name(self.name)
        return Operation(
            library.ALLGATHER, [x * factor for x in grads], name, self.process_set
        ).result()
