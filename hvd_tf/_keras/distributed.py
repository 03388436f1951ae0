"""Turns a Keras optimizer, in place, into one that reduces gradients exactly once."""

import contextlib
import functools
from typing import Any, Iterator, List, Optional, Sequence

from hvd_tf._core import job
from hvd_tf._keras import compat
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training import reduced_gradients
from hvd_tf._tensorflow.training.accumulation import Accumulator
from hvd_tf._tensorflow.training.exchange import GradientExchange


class _Accumulator(Accumulator):
    def _meanwhile(self, grad: Any) -> Any:
        return tf.zeros_like(grad)  # the same on all ranks, for a loss scaler to judge

    def _zeros(self, name: str, shape: Any, dtype: Any) -> Any:
        return compat.zeros(f"accumulated_{name}", shape, dtype)


class State:
    """Kept apart from the optimizer, which would put its variables into checkpoints."""

    def __init__(self, exchange: GradientExchange, name: str) -> None:
        self.exchange, self.name = exchange, name
        self.accumulator = _Accumulator(exchange.options) if exchange.options.passes > 1 else None
        self._is_prepared = False

    def may_communicate(self) -> bool:
        return not job.is_initialized() or self.exchange.has_peers()

    def after_computing(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
        reduced_gradients.issue(sources, self)
        return self._combine(grads, sources, self.exchange.reduce)

    def before_applying(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
        if self._is_prepared:
            return list(grads)
        issuers = list(map(reduced_gradients.redeem, grads, sources))
        if self in issuers:
            return list(grads)

        def reduce_the_rest(grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
            fresh = [None if issuer else grad for grad, issuer in zip(grads, issuers)]
            reduced = self.exchange.reduce(fresh, sources)
            return [old if issuer else new for old, new, issuer in zip(grads, reduced, issuers)]

        return self._combine(grads, sources, reduce_the_rest)

    @contextlib.contextmanager
    def prepared_for_inner(self, grads: Sequence[Any], sources: Sequence[Any]) -> Iterator[Any]:
        prepared = self.before_applying(grads, sources)
        self._is_prepared = True
        try:
            yield prepared
        finally:
            self._is_prepared = False

    def _combine(self, grads: Sequence[Any], sources: Sequence[Any], reduce: Any) -> List[Any]:
        with tf.name_scope(self.name):
            if self.accumulator is None:
                return reduce(grads, sources)
            return self.accumulator.add(grads, sources, reduce)


def state_of(optimizer: Any) -> Optional[State]:
    return getattr(optimizer, "_hvd_tf_state", None)


def distribute(optimizer: Any, state: State) -> None:
    inner = compat.innermost(optimizer)
    if state_of(inner) is None:
        object.__setattr__(inner, "__class__", _subclass(inner.__class__))
    object.__setattr__(inner, "_hvd_tf_state", state)
    for each in (inner, optimizer):
        vars(each).update(
            register_local_var=state.exchange.keep_local,
            process_set=state.exchange.options.process_set,
            scale_local_gradients=state.exchange.options.scale_local_gradients,
        )
    if compat.IS_KERAS_3:
        compat.teach_keras_3(state_of)


@functools.lru_cache(maxsize=None)
def _subclass(base: Any) -> Any:
    """It has the name and the module of its base, so that a saved model loads without us."""
    members = {name: _computing(getattr(base, name)) for name in compat.computing_methods(base)}
    if compat.IS_KERAS_3:
        members["apply"] = _applying_lists(base.apply)
    elif hasattr(base, "apply_gradients"):
        members["apply_gradients"] = _applying_pairs(base.apply_gradients)
    return type(base.__name__, (base,), {"__module__": base.__module__, **members})


def _computing(method: Any) -> Any:
    @tf_compat.entry_point
    def compute(self: Any, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        var_list = kwargs.pop("params", var_list)
        with compat.clipping_deferred(self) as clip:
            result = list(method(self, loss, var_list, *args, **kwargs))
        are_pairs = bool(result) and isinstance(result[0], tuple)
        grads, sources = zip(*result) if are_pairs else (result, tf.nest.flatten(var_list))
        grads = list(map(clip, self._hvd_tf_state.after_computing(grads, sources)))
        return list(zip(grads, sources)) if are_pairs else grads

    return compute


def _applying_pairs(method: Any) -> Any:
    @tf_compat.entry_point
    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        grads, sources = [grad for grad, _ in pairs], [source for _, source in pairs]
        return _apply(
            self,
            grads,
            sources,
            lambda grads: method(self, list(zip(grads, sources)), *args, **kwargs),
        )

    return apply_gradients


def _applying_lists(method: Any) -> Any:
    @tf_compat.entry_point
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        sources = list(trainable_variables or self._trainable_variables)
        if len(sources) != len(grads):
            return method(self, grads, trainable_variables)  # raises Keras' own error
        return _apply(self, list(grads), sources, lambda grads: method(self, grads, sources))

    return apply


def _apply(optimizer: Any, grads: List[Any], sources: List[Any], apply: Any) -> Any:
    state = optimizer._hvd_tf_state
    grads = state.before_applying(grads, sources)
    if state.accumulator is None:
        return apply(grads)

    def then_true(action: Any) -> Any:
        with tf.control_dependencies([] if action is None else [action]):
            return tf.identity(True)

    compat.build(optimizer, [source for grad, source in zip(grads, sources) if grad is not None])
    return tf_compat.cond(
        state.accumulator.is_last_pass(grads),
        lambda: then_true(apply(grads)),
        lambda: then_true(compat.count_step(optimizer)),
    )
