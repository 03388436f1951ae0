"""Before 2.4, Keras clips gradients as it computes them, which is before they are reduced."""

import contextlib
from typing import Any, Callable, Dict, Iterator, List

from hvd_tf._keras.compat import keras_of, optimizers
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf

Clip = Callable[[List[Any]], List[Any]]
_IS_DUE = "_hvd_tf_is_clipping_due"


@contextlib.contextmanager
def deferred(optimizer: Any) -> Iterator[Clip]:
    """Keeps the optimizer from clipping what it computes. Yields a function that does it later."""
    own, limits = vars(optimizer), optimizers.early_limits(optimizer)
    for name in limits:
        del own[name]
    if _clips_on_request(type(optimizer)):  # it reads them even if they are not set
        own.update(dict.fromkeys(limits))
    try:
        yield lambda grads: _clipped(optimizer, grads, limits)
    finally:
        own.update(limits)
        own.pop(_IS_DUE, None)


def _clipped(optimizer: Any, grads: List[Any], limits: Dict[str, Any]) -> List[Any]:
    def each(change: Callable[[Any], Any]) -> List[Any]:
        return [None if grad is None else change(grad) for grad in grads]

    if keras_of(optimizer).is_standalone:
        if "clipnorm" in limits:
            grads = tf.clip_by_global_norm(each(tf.convert_to_tensor), limits["clipnorm"])[0]
        grads = each(tf.convert_to_tensor) if limits else grads  # which sums repeated rows
    elif "clipnorm" in limits:
        grads = each(lambda grad: tf.clip_by_norm(grad, limits["clipnorm"]))
    if "clipvalue" in limits:
        grads = each(lambda grad: tf.clip_by_value(grad, -limits["clipvalue"], limits["clipvalue"]))
    return grads


def _clips_on_request(optimizer_class: Any) -> bool:
    """The ``fit`` of 2.2 and 2.3 computes gradients itself, and asks the optimizer to clip them."""
    return hasattr(optimizer_class, "_clip_gradients") and hasattr(optimizer_class, "_set_hyper")


def members(base: Any) -> Dict[str, Any]:
    """For a subclass that only notes that request. ``before`` meets it."""

    @compat.entry_point
    def _clip_gradients(self: Any, grads: List[Any]) -> List[Any]:
        vars(self)[_IS_DUE] = True
        return grads

    is_old = _clips_on_request(base) and not hasattr(base, "_transform_gradients")
    return {"_clip_gradients": _clip_gradients} if is_old else {}


def before(update: Callable[[List[Any]], Any], optimizer: Any) -> Callable[[List[Any]], Any]:
    """``update``, with its gradients clipped first if that has been asked for."""
    if not vars(optimizer).pop(_IS_DUE, False):
        return update
    return lambda grads: update(optimizer._hvd_tf_base._clip_gradients(optimizer, grads))
