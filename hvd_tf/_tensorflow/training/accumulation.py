"""Sums gradients over several backward passes, and exchanges them on the last."""

import weakref
from typing import Any, Callable, Dict, List, Sequence

from hvd_tf._core.training import combinations
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import xla_library

Reduce = Callable[[Sequence[Any], Sequence[Any]], List[Any]]


class Accumulator:
    """One count of passes, and a sum for each variable."""

    def __init__(self, options: ReductionOptions) -> None:
        self.options = options
        self._counter = self._zeros("pass", [], tf.int64)
        self._sums: Dict[int, Any] = {}  # by the id of a variable
        track(self)

    def add(
        self, grads: Sequence[Any], sources: Sequence[Any], reduce: Reduce, loss_scale: Any = None
    ) -> List[Any]:
        """Counts a pass. The last pass of a step gives the reduced sums.

        Nothing is stored until every gradient has been computed and reduced, so a run that fails
        before then, as at the end of the data, is no pass. ``loss_scale`` is a factor in the
        gradients that may change between passes; the sums are stored without it.
        """
        passes, is_mean = self.options.passes, self.options.average_aggregated_gradients
        dense = {i: densified(g, self.options) for i, g in enumerate(grads) if g is not None}
        if not dense:
            return list(grads)
        stores = {i: self._store(sources[i], grad) for i, grad in dense.items()}
        with after(list(dense.values())):
            count = self._counter.read_value() + 1
            totals = {
                i: _times(stores[i].read_value(), loss_scale) + grad for i, grad in dense.items()
            }

        def commit(results: List[Any], sums: List[Any]) -> List[Any]:
            with after(results):
                writes = [stores[i].assign(x, read_value=False) for i, x in zip(dense, sums)]
                writes.append(self._counter.assign(count % passes, read_value=False))
            with after(writes):
                return [tf.identity(result) for result in results]

        def last_pass() -> List[Any]:
            scaled = {i: x / passes if is_mean else x for i, x in totals.items()}
            reduced = reduce([scaled.get(i) for i in range(len(grads))], sources)
            return commit([reduced[i] for i in dense], [tf.zeros_like(totals[i]) for i in dense])

        def other_pass() -> List[Any]:
            inverse = None if loss_scale is None else 1 / loss_scale
            sums = [_times(total, inverse) for total in totals.values()]
            return commit([self._meanwhile(grad) for grad in dense.values()], sums)

        by_index = dict(zip(dense, compat.cond(tf.equal(count, passes), last_pass, other_pass)))
        return [by_index.get(i) for i in range(len(grads))]

    def is_last_pass(self, grads: Sequence[Any]) -> Any:
        """Whether the pass that gave these gradients completed a step."""
        with after([grad for grad in grads if grad is not None]):
            return tf.equal(self._counter.read_value(), 0)

    def variables(self) -> List[Any]:
        return [self._counter, *self._sums.values()]

    def _meanwhile(self, grad: Any) -> Any:
        """What ``add`` gives on the other passes: this rank's gradient, without any overflow.

        A loss scaler that saw one rank's overflow would change that rank's scale alone. The sum
        keeps the overflow, so every rank sees it on the last pass.
        """
        if grad.dtype not in (tf.float16, tf.float32, tf.float64):
            return grad
        return v1.where_v2(tf.math.is_finite(grad), grad, tf.zeros([], grad.dtype))

    def _store(self, source: Any, grad: Any) -> Any:
        if isinstance(grad, tf.IndexedSlices):
            name = compat.variable_path(source)
            self.options.check(combinations.TENSORFLOW, combinations.SPARSE, variable=name)
        if id(source) not in self._sums:
            self._sums[id(source)] = self._zeros("sum", source.shape, grad.dtype)
        return self._sums[id(source)]

    def _zeros(self, name: str, shape: Any, dtype: Any) -> Any:
        with tf.init_scope():
            return v1.Variable(
                tf.zeros(shape, dtype),
                trainable=False,
                collections=[v1.GraphKeys.LOCAL_VARIABLES],
                name=f"accumulated_{name}",
                use_resource=True,
            )


_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()


def track(holder: Any) -> None:
    """Notes an object whose ``variables()`` describe an unfinished update."""
    _holders.add(holder)


def variables_of_unfinished_updates() -> List[Any]:
    """Every accumulator's count and sums. Setting them to zero drops the passes so far."""
    return [x for each in list(_holders) for x in each.variables()]


def densified(grad: Any, options: ReductionOptions) -> Any:
    """Always under XLA, which cannot gather a number of rows that differs between ranks."""
    is_sparse = isinstance(grad, tf.IndexedSlices)
    is_converted = is_sparse and (options.sparse_as_dense or xla_library.is_compiling())
    return tf.convert_to_tensor(grad) if is_converted else grad


def _times(tensor: Any, factor: Any) -> Any:
    return tensor if factor is None else tensor * tf.cast(factor, tensor.dtype)


def after(earlier: List[Any]) -> Any:
    """Control dependencies through one op, since n ops that each wait for n others cost n * n."""
    return tf.control_dependencies([] if tf.executing_eagerly() else [tf.group(earlier)])
