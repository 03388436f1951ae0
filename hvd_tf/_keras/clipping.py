"""``global_clipnorm`` for a model with local variables.

Keras would take the norm of this rank's gradients, so each rank would scale the shared ones by
another factor. The norm of one process includes every rank's local gradients.
"""

from typing import Any, Callable, List

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import id_of
from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import raw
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
    """Takes reduced gradients. Without local ones, it leaves the clipping to Keras."""
    present = [(grad, exchange.is_local(x)) for grad, x in zip(grads, sources) if grad is not None]
    local = [grad for grad, is_local in present if is_local]
    shared = [grad for grad, is_local in present if not is_local]
    if not (local and shared and exchange.reduces_gradients()):
        return grads
    base = f"{exchange.prefix()}norm of the local gradients"
    set_id = id_of(exchange.options.process_set)
    mine = tf.linalg.global_norm(local) ** 2
    everyones = raw.run("allreduce", base, set_id, tensors=[mine], reduction=reductions.Sum)[0]
    norm = tf.sqrt(tf.linalg.global_norm(shared) ** 2 + everyones)
    return tf.clip_by_global_norm(grads, limit * _MARGIN, norm)[0]
