"""Reduces a model's gradients. The optimizers and tapes share it."""

import warnings
from typing import Any, Dict, List, Sequence

import numpy as np

from hvd_tf._core import job, reductions
from hvd_tf._tensorflow import compat, keys, raw, variables
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.reducer import Reducer


class GradientExchange:
    def __init__(
        self,
        device_dense: str,
        device_sparse: str,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        gradient_predivide_factor: float,
        num_groups: int,
        groups: Any,
        scale_local_gradients: bool,
    ) -> None:
        op, factor = reductions.choose(op), gradient_predivide_factor
        if not factor > 0:
            raise ValueError(f"gradient_predivide_factor must be positive, not {factor!r}.")
        if factor != 1 and op != reductions.Average:
            raise ValueError(
                f"gradient_predivide_factor={factor} needs op=Average, not {reductions.NAMES[op]}."
            )
        if num_groups:
            warnings.warn("num_groups is deprecated; use groups.", DeprecationWarning, stacklevel=3)
            groups = num_groups if groups is None else groups
        is_count = isinstance(groups, (int, np.integer)) and groups > 0
        if not (groups is None or is_count or isinstance(groups, (list, tuple))):
            raise ValueError(f"groups must be a positive number or lists of variables: {groups!r}.")
        self._reducer = Reducer(op, 1 / factor, factor, compression, device_dense, device_sparse)
        self._sparse_as_dense = sparse_as_dense
        self._groups = groups
        self._scale_local = scale_local_gradients
        self._local: Dict[int, Any] = {}

    def keep_local(self, variable: Any) -> None:
        self._local.update((id(part), part) for part in variables.flatten([variable]))

    def densified(self, grad: Any) -> Any:
        is_converted = self._sparse_as_dense and isinstance(grad, tf.IndexedSlices)
        return tf.convert_to_tensor(grad) if is_converted else grad

    def reduce(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
        if job.size() == 1:
            return list(grads)
        grads = [self.densified(grad) for grad in grads]
        names = keys.of_variables(sources)
        present = [i for i, grad in enumerate(grads) if grad is not None]
        for group in self._grouped(
            [i for i in present if id(sources[i]) not in self._local], sources
        ):
            group.sort(key=names.__getitem__)
            base = f"gradient of {names[group[0]].base}"
            reduced = self._reducer.reduce(
                [grads[i] for i in group], base, [names[i].path for i in group]
            )
            for i, grad in zip(group, reduced):
                grads[i] = grad
        for i in present:
            if self._scale_local and id(sources[i]) in self._local:
                grads[i] = _divided_by_size(grads[i])
        return grads

    def _grouped(self, indices: List[int], sources: Sequence[Any]) -> List[List[int]]:
        """One op for each gradient lets it leave as soon as it is computed."""
        if self._groups is None:
            groups = [indices] if compat.collectives_run_in_turn() else [[i] for i in indices]
        elif isinstance(self._groups, (list, tuple)):
            alone = {id(sources[i]): i for i in indices}
            groups = [
                [alone.pop(id(part)) for part in variables.flatten(listed) if id(part) in alone]
                for listed in self._groups
            ]
            grouped = {i for group in groups for i in group}
            groups += [[i] for i in indices if i not in grouped]
        else:
            count = max(1, min(self._groups, len(indices)))
            groups = [part.tolist() for part in np.array_split(indices, count)]
        return [group for group in groups if group]


def _divided_by_size(grad: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(_divided_by_size(grad.values), grad.indices, grad.dense_shape)
    return grad / tf.cast(raw.query("size"), grad.dtype)
