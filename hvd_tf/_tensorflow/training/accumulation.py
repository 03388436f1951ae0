"""Sums gradients over several backward passes, and exchanges them on the last."""

import weakref
from typing import Any, Callable, Dict, List, Sequence

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import xla_library
from hvd_tf._tensorflow.reduced_gradients import values_of
from hvd_tf._tensorflow.tables import gradients, parts
from hvd_tf._tensorflow.training import sums

Reduce = Callable[[Sequence[Any], Sequence[Any]], List[Any]]


class Accumulator:
    """One count of passes, and a sum for each variable."""

    def __init__(self, options: ReductionOptions) -> None:
        self.options = options
        self._counter = self._zeros("pass", [], tf.int64)
        self._sums: Dict[int, sums.DenseSum] = {}  # by the id of a variable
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
        pairs = enumerate(zip(grads, sources))
        given = {i: densified(g, source, self.options) for i, (g, source) in pairs if g is not None}
        if not given:
            return list(grads)
        stores = {i: self._store(sources[i], grad) for i, grad in given.items()}
        with after(list(map(values_of, given.values()))):
            count = self._counter.read_value() + 1
            totals = {i: stores[i].plus(grad, loss_scale) for i, grad in given.items()}

        def commit(results: List[Any], write: Callable[[Any, Any], List[Any]]) -> List[Any]:
            with after(list(map(values_of, results))):
                writes = [op for i, total in totals.items() for op in write(stores[i], total)]
                writes.append(self._counter.assign(count % passes, read_value=False))
            with after(writes):
                return list(map(sums.identity, results))

        def last_pass() -> List[Any]:
            scaled = {
                i: sums.with_values(total, lambda x: x / passes if is_mean else x)
                for i, total in totals.items()
            }
            reduced = reduce([scaled.get(i) for i in range(len(grads))], sources)
            return commit([reduced[i] for i in given], lambda store, total: store.clear(total))

        def other_pass() -> List[Any]:
            results = [self._meanwhile(grad, sources[i]) for i, grad in given.items()]
            return commit(results, lambda store, total: store.store(total, loss_scale))

        by_index = dict(zip(given, compat.cond(tf.equal(count, passes), last_pass, other_pass)))
        return [by_index.get(i) for i in range(len(grads))]

    def is_last_pass(self, grads: Sequence[Any]) -> Any:
        """Whether the pass that gave these gradients completed a step."""
        with after([grad for grad in grads if grad is not None]):
            return tf.equal(self._counter.read_value(), 0)

    def variables(self) -> List[Any]:
        return [self._counter, *(x for store in self._sums.values() for x in store.variables)]

    def _meanwhile(self, grad: Any, source: Any) -> Any:
        """What ``add`` gives on the other passes: this rank's gradient, without any overflow.

        A loss scaler that saw one rank's overflow would change that rank's scale alone. The sum
        keeps the overflow, so every rank sees it on the last pass.
        """
        if grad.dtype not in (tf.float16, tf.float32, tf.float64):
            return grad
        zero = tf.zeros([], grad.dtype)
        return sums.with_values(grad, lambda x: v1.where_v2(tf.math.is_finite(x), x, zero))

    def _store(self, source: Any, grad: Any) -> sums.DenseSum:
        part = parts.of(source)
        if part:
            gradients.check_sparse(grad, part)
        kind = sums.Rows if isinstance(grad, tf.IndexedSlices) else sums.DenseSum
        if id(source) not in self._sums:
            self._sums[id(source)] = kind(self._zeros, source, grad)
        if type(self._sums[id(source)]) is not kind:
            raise ValueError(
                f"With backward_passes_per_step, {compat.variable_path(source)!r} has a sparse "
                "gradient in only some passes, as when XLA compiles the others. Pass "
                "sparse_as_dense=True."
            )
        return self._sums[id(source)]

    def _zeros(self, name: str, shape: Any, dtype: Any) -> Any:
        return local_zeros(f"accumulated_{name}", shape, dtype)


def local_zeros(name: str, shape: Any, dtype: Any) -> Any:
    """A variable that no checkpoint holds. A size of None starts as 0, and may change."""
    shape = tf.TensorShape(shape)
    with tf.init_scope():
        zeros = tf.zeros([size or 0 for size in shape.as_list()], dtype)
        options = dict(trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        return v1.Variable(zeros, name=name, use_resource=True, shape=shape, **options)


_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()


def track(holder: Any) -> None:
    """Notes an object whose ``variables()`` describe an unfinished update."""
    _holders.add(holder)


def variables_of_unfinished_updates() -> List[Any]:
    """Every accumulator's count and sums. Setting them to zero drops the passes so far."""
    return [x for each in list(_holders) for x in each.variables()]


def densified(grad: Any, source: Any, options: ReductionOptions) -> Any:
    """Always under XLA, which cannot gather a number of rows that differs between ranks."""
    is_sparse = isinstance(grad, tf.IndexedSlices) and not parts.of(source)
    is_converted = is_sparse and (options.sparse_as_dense or xla_library.is_compiling())
    return tf.convert_to_tensor(grad) if is_converted else grad


def after(earlier: List[Any]) -> Any:
    """Control dependencies through one op, since n ops that each wait for n others cost n * n."""
    return tf.control_dependencies([] if tf.executing_eagerly() else [tf.group(earlier)])
