"""Reduces a list of dense and sparse tensors with one set of options."""

import contextlib
from typing import Any, ContextManager, List, NamedTuple, Sequence

from hvd_tf._core import reductions
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.compression import Compression
from hvd_tf._tensorflow.ops import raw

has_been_used = False  # whether this process has reduced anything, for the optimizer's warning


def placed_on(device: str) -> ContextManager[Any]:
    return tf.device(device) if device else contextlib.nullcontext()


class Reducer(NamedTuple):
    op: int
    prescale: float
    postscale: float
    compression: Any
    device_dense: str
    device_sparse: str

    def reduce(
        self, tensors: Sequence[Any], base: str, set_id: int, labels: Sequence[str] = ()
    ) -> List[Any]:
        is_sparse = [isinstance(tensor, tf.IndexedSlices) for tensor in tensors]
        dense = [tensor for tensor, sparse in zip(tensors, is_sparse) if not sparse]
        slices = [tensor for tensor, sparse in zip(tensors, is_sparse) if sparse]
        # A lone sparse tensor keeps the plain key, so that meeting a dense one is an error.
        sparse_base = f"{base}/sparse" if dense and base else base
        sparse_results = iter(slices and self._gather(slices, sparse_base, set_id, labels))
        dense_results = iter(dense and self.reduce_dense("allreduce", dense, base, set_id, labels))
        return [next(sparse_results if sparse else dense_results) for sparse in is_sparse]

    def reduce_dense(
        self,
        kind: str,
        tensors: Sequence[Any],
        base: str,
        set_id: int,
        labels: Sequence[str] = (),
    ) -> List[Any]:
        engine_casts = self.compression in (Compression.fp16, Compression.bf16)
        compression = Compression.none if engine_casts else self.compression
        with placed_on(self.device_dense):
            compressed, contexts = zip(*map(compression.compress, tensors))
            wire = self.compression.wire if engine_casts else ""
            options = dict(prescale=self.prescale, postscale=self.postscale, wire=wire)
            results = raw.run(
                kind, base, set_id, labels, tensors=compressed, reduction=self.op, **options
            )
            return list(map(compression.decompress, results, contexts))

    def _gather(
        self, slices: List[Any], base: str, set_id: int, labels: Sequence[str]
    ) -> List[Any]:
        if self.op not in (reductions.Sum, reductions.Average):
            raise NotImplementedError(
                f"IndexedSlices take Sum or Average, not {reductions.NAMES[self.op]}."
            )
        if (self.prescale, self.postscale) != (1, 1):
            raise NotImplementedError(
                f"IndexedSlices cannot be scaled by {self.prescale} and {self.postscale}. "
                "Make them dense first, as sparse_as_dense=True does."
            )
        with placed_on(self.device_sparse):
            parts = [part for each in slices for part in (each.values, each.indices)]
            labels = [*labels, f"op {reductions.NAMES[self.op]}"]
            gathered = raw.run("allgather", base, set_id, labels, tensors=parts).outputs
            values, indices = gathered[::2], gathered[1::2]
            if self.op == reductions.Average:
                size = raw.query("size", set_id)
                values = [each / tf.cast(size, each.dtype) for each in values]
        return list(map(tf.IndexedSlices, values, indices, [each.dense_shape for each in slices]))
