"""Sums gradients over several backward passes, and exchanges them on the last."""

from typing import Any, Callable, Dict, List, Sequence, Tuple

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.training.exchange import GradientExchange

Reduce = Callable[[Sequence[Any], Sequence[Any]], List[Any]]


class Accumulator:
    def __init__(self, exchange: GradientExchange, passes: int, mean: bool) -> None:
        self._exchange, self._passes, self._mean = exchange, passes, mean
        self._counter = self._zeros("pass", [], tf.int64)
        self._sums: Dict[int, Any] = {}  # by the id of a variable

    def add(
        self, grads: Sequence[Any], sources: Sequence[Any], reduce: Reduce
    ) -> Tuple[List[Any], Any]:
        """Returns the gradients, and a tensor that is true on the passes that should apply them."""
        dense = {i: self._exchange.densified(g) for i, g in enumerate(grads) if g is not None}
        stores = {i: self._store(sources[i], grad) for i, grad in dense.items()}
        is_last = tf.equal(self._counter.assign((self._counter + 1) % self._passes), 0)
        totals = {i: stores[i] + grad for i, grad in dense.items()}

        def last_pass() -> List[Any]:
            scaled = {i: x / self._passes if self._mean else x for i, x in totals.items()}
            reduced = reduce([scaled.get(i) for i in range(len(grads))], sources)
            return [_after_storing(reduced[i], stores[i], tf.zeros_like(totals[i])) for i in dense]

        def other_pass() -> List[Any]:
            return [_after_storing(self._meanwhile(dense[i]), stores[i], totals[i]) for i in dense]

        results = compat.cond(is_last, last_pass, other_pass) if dense else []
        by_index = dict(zip(dense, results))
        return [by_index.get(i) for i in range(len(grads))], is_last

    def _meanwhile(self, grad: Any) -> Any:
        """What stands for a gradient on the other passes."""
        return grad

    def _store(self, source: Any, grad: Any) -> Any:
        if isinstance(grad, tf.IndexedSlices):
            raise ValueError(
                f"The gradient of {compat.variable_path(source)!r} is sparse, so "
                f"backward_passes_per_step={self._passes} needs sparse_as_dense=True."
            )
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


def _after_storing(result: Any, store: Any, value: Any) -> Any:
    with tf.control_dependencies([result]):
        stored = store.assign(value, read_value=False)
    with tf.control_dependencies([stored]):
        return tf.identity(result)
