"""Sums gradients over several backward passes, and exchanges them on the last."""

from typing import Any, List, Sequence, Tuple

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.exchange import GradientExchange


def accumulate(
    grads: Sequence[Any],
    sources: Sequence[Any],
    exchange: GradientExchange,
    passes: int,
    mean: bool,
) -> Tuple[List[Any], Any]:
    """Returns the gradients, and a tensor that is true on the passes that should apply them.

    On the other passes they are this rank's own, for that pass alone.
    """
    dense = {i: exchange.densified(grad) for i, grad in enumerate(grads) if grad is not None}
    for i, grad in dense.items():
        if isinstance(grad, tf.IndexedSlices):
            raise ValueError(
                f"The gradient of {compat.variable_path(sources[i])!r} is sparse, so "
                f"backward_passes_per_step={passes} needs sparse_as_dense=True."
            )
    counter = _local_zeros("pass", [], tf.int64)
    stores = {i: _local_zeros("sum", sources[i].shape, grad.dtype) for i, grad in dense.items()}
    is_last = tf.equal(counter.assign((counter + 1) % passes), 0)
    totals = {i: stores[i] + grad for i, grad in dense.items()}

    def last_pass() -> List[Any]:
        scaled = {i: total / passes if mean else total for i, total in totals.items()}
        reduced = exchange.reduce([scaled.get(i) for i in range(len(grads))], sources)
        return [_after_storing(reduced[i], stores[i], tf.zeros_like(totals[i])) for i in dense]

    def other_pass() -> List[Any]:
        return [_after_storing(dense[i], stores[i], totals[i]) for i in dense]

    results = compat.cond(is_last, last_pass, other_pass) if dense else []
    by_index = dict(zip(dense, results))
    return [by_index.get(i) for i in range(len(grads))], is_last


def _local_zeros(name: str, shape: Any, dtype: Any) -> Any:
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
