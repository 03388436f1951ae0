"""``global_clipnorm`` for a model with local variables or sharded tables.

Keras would take the norm of this rank's gradients, so each rank would scale the shared ones by
another factor. The norm of one process includes every rank's local gradients.
"""

from typing import Any, Callable, List

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import id_of
from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import raw
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training.exchange import GradientExchange

_MARGIN = 1 - 1e-6  # keeps the result under the limit, so that Keras' own clipping leaves it alone


def before(
    update: Callable[[List[Any]], Any], optimizer: Any, exchange: GradientExchange, sources: Any
) -> Callable[[List[Any]], Any]:
    """``update``, with its gradients clipped first where Keras cannot do that."""
    limit = optimizers.global_norm_limit(optimizer)
    if limit is None:
        return update
    return lambda grads: update(_clipped(exchange, grads, sources, limit))


def _clipped(exchange: GradientExchange, grads: List[Any], sources: List[Any], limit: Any) -> Any:
    """Takes reduced gradients. Without such variables, it leaves the clipping to Keras."""
    present = [(grad, exchange.is_local(x)) for grad, x in zip(grads, sources) if grad is not None]
    local = [grad for grad, is_local in present if is_local]
    shared = [grad for grad, is_local in present if not is_local]
    has_tables = any(grad is not None and parts.of(x) for grad, x in zip(grads, sources))
    if not (((local and shared) or has_tables) and exchange.reduces_gradients()):
        return grads

    def combined(what: str, squares: Any, op: int) -> Any:
        base, set_id = f"{exchange.prefix()}norm of {what}", id_of(exchange.options.process_set)
        return raw.run("allreduce", base, set_id, tensors=[squares], reduction=op)[0]

    squares = tf.linalg.global_norm(shared) ** 2
    if has_tables:  # each rank has summed a table's rows in another order
        squares = combined("the gradients", squares, reductions.Max)
    if local:
        squares += combined(
            "the local gradients", tf.linalg.global_norm(local) ** 2, reductions.Sum
        )
    return tf.clip_by_global_norm(grads, limit * _MARGIN, tf.sqrt(squares))[0]
