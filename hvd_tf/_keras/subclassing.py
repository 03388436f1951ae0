"""Makes a Keras optimizer data-parallel in place, by giving it a subclass of its own class."""

import functools
from typing import Any, Callable, Dict, List, Optional, Sequence

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import (
    clipping,
    compat,
    replica_check,
    round_ends,
    sharding,
    symbolic,
    table_updates,
)
from hvd_tf._keras.compat import models, old_clipping, optimizers
from hvd_tf._keras.gradient_reducer import GradientReducer
from hvd_tf._keras.updates import update_on_last_pass
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import xla_library


def reducer_of(optimizer: Any) -> Optional[GradientReducer]:
    """None for a plain optimizer. A loss scaler has that of the optimizer inside it."""
    return getattr(optimizers.innermost(optimizer), "_hvd_tf_reducer", None)


def distribute(optimizer: Any, options: ReductionOptions, name: Optional[str]) -> GradientReducer:
    keras = compat.keras_of(optimizer)
    _patch_keras(keras)
    if options.low_rank:
        _report_loss_scales(keras)
    if options.sync_every > 1:
        round_ends.add_to_every_fit(keras)
    inner = optimizers.innermost(optimizer)
    reducer = GradientReducer(keras, options, name)
    for each in [inner] if inner is optimizer else [inner, optimizer]:
        base = getattr(type(each), "_hvd_tf_base", type(each))
        object.__setattr__(each, "__class__", _subclass(base, each is inner, options, name))
    vars(inner)["_hvd_tf_reducer"] = reducer  # past Keras' tracking of attributes
    return reducer


def _subclass(base: Any, is_inner: bool, options: ReductionOptions, name: Optional[str]) -> Any:
    """It has the name and the module of its base, so that a saved model loads without us."""

    @functools.wraps(base.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Reached through from_config, by tools that clone a model.
        base.__init__(self, *args, **kwargs)
        distribute(self, options, name)

    members: Dict[str, Any] = {
        "__module__": base.__module__,
        "__init__": __init__,
        "_hvd_tf_base": base,
        "__repr__": _repr,
        "register_local_var": _register_local_var,
        "process_set": options.process_set,
        "scale_local_gradients": options.scale_local_gradients,
    }
    if is_inner:  # a loss scaler computes through it, and _patch_keras sees to its applying
        members.update(
            {x: _computing(getattr(base, x)) for x in optimizers.computing_methods(base)}
        )
        members.update(old_clipping.members(base))
        if hasattr(base, optimizers.applying_method(base)):
            members[optimizers.applying_method(base)] = _applying(base)
        elif hasattr(base, "get_updates"):
            members.update(symbolic.members(base))
        if options.sharded:
            members.update(sharding.members(base))
        members.update(table_updates.members(base, members))
    if options.passes > 1 and hasattr(base, "finalize_variable_values"):
        members["finalize_variable_values"] = _finalizing(base.finalize_variable_values, options)
    for each in optimizers.stepping_methods(base):
        members[each] = _stepping(members.get(each) or getattr(base, each))
    return type(base)(base.__name__, (base,), members)


@functools.lru_cache(maxsize=None)
def _patch_keras(keras: compat.Keras) -> None:
    """Changes two things that Keras asks no optimizer about, but only for our optimizers."""
    # `compile` may put a plain loss scaler around our optimizer. That scaler must see the reduced
    # gradients, or the ranks would disagree on skipping a step.
    for scaler in optimizers.loss_scaler_classes(keras):
        setattr(scaler, optimizers.applying_method(scaler), _applying(scaler))

    models.guard_automatic_xla(keras, _communicates, cannot_compile)


@functools.lru_cache(maxsize=None)
def _report_loss_scales(keras: compat.Keras) -> None:
    """A loss scaler of Keras 2 has the optimizer inside it compute the scaled gradients."""

    def reporting(method: Any) -> Any:
        @tf_compat.entry_point
        def compute(self: Any, *args: Any, **kwargs: Any) -> Any:
            reducer = reducer_of(self)
            if reducer is None:
                return method(self, *args, **kwargs)
            with reducer.exchange.scaled_by(lambda: self.get_scaled_loss(tf.constant(1.0))):
                return method(self, *args, **kwargs)

        return compute

    for scaler in optimizers.loss_scaler_classes(keras):
        for name in optimizers.computing_methods(scaler):
            setattr(scaler, name, reporting(getattr(scaler, name)))


def _communicates(model: Any) -> bool:
    reducer = reducer_of(getattr(model, "optimizer", None))
    return reducer is not None and reducer.may_communicate()


def cannot_compile(model: Any) -> bool:
    """Whether the model's optimizer has collectives that XLA cannot compile here."""
    reducer: Any = reducer_of(getattr(model, "optimizer", None))
    return _communicates(model) and (reducer.options.sharded or not xla_library.is_available())


def _repr(self: Any) -> str:
    """Libraries such as tensorflow-recommenders-addons look for "horovod._keras" in it."""
    return f"<hvd_tf's horovod._keras.{type(self).__name__} object at {id(self):#x}>"


def _register_local_var(self: Any, var: Any) -> None:
    """Leaves this variable's gradient unreduced, so that each rank trains its own copy."""
    optimizers.innermost(self)._hvd_tf_reducer.exchange.keep_local(var)


def _finalizing(method: Any, options: ReductionOptions) -> Any:
    """``fit`` ends by giving the weights their averages, which are zeros before any update."""

    def finalize_variable_values(self: Any, var_list: Any) -> None:
        if not tf.executing_eagerly() or optimizers.iterations_of(self) >= options.passes:
            method(self, var_list)

    return finalize_variable_values


def _stepping(method: Any) -> Any:
    """The script never sees the gradients of a method that both computes and applies them."""

    @tf_compat.entry_point
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = optimizers.innermost(self)._hvd_tf_reducer.exchange
        with exchange.in_whole_step(optimizers.sums_repeated_rows(self)):
            return method(self, *args, **kwargs)

    return step


def _computing(method: Any) -> Any:
    @tf_compat.entry_point
    def compute(self: Any, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        var_list = kwargs.pop("params", var_list)
        with old_clipping.deferred(self) as clip:
            result = list(method(self, loss, var_list, *args, **kwargs))
        are_pairs = bool(result) and isinstance(result[0], tuple)
        grads, sources = zip(*result) if are_pairs else (result, tf.nest.flatten(var_list))
        if optimizers.applying_method(type(self)) in vars(self):
            _refuse_tables(self._hvd_tf_reducer, sources)
        if optimizers.is_symbolic(self):  # nothing follows in which to do that
            clip = clipping.before(clip, self, self._hvd_tf_reducer.exchange, sources)
        grads = clip(self._hvd_tf_reducer.after_computing(grads, sources))
        return list(zip(grads, sources)) if are_pairs else grads

    return compute


def _refuse_tables(reducer: GradientReducer, sources: Sequence[Any]) -> None:
    """For an optimizer whose applying a library has taken over, without registering its tables."""
    for source in sources if reducer.may_communicate() else []:
        # Such a variable declares no rows, and holds those that a step has looked up.
        if not (source.shape.num_elements() or reducer.exchange.is_local(source)):
            raise ValueError(
                f"{tf_compat.variable_path(source)!r} has no fixed rows, as a dynamic embedding, "
                "so a row of its gradient may belong to another id on each rank. Give it to "
                "register_local_var. DynamicEmbeddingOptimizer does so only when it wraps a "
                "DistributedOptimizer of keras.optimizers.legacy."
            )


def _applying(base: Any) -> Any:
    method = getattr(base, optimizers.applying_method(base))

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

    @tf_compat.entry_point
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        sources = optimizers.variables_to_update(self, trainable_variables)
        if len(sources) != len(grads):
            return method(self, grads, trainable_variables)  # raises Keras' own error
        return _apply(self, list(grads), sources, lambda grads: method(self, grads, sources))

    return {"apply": apply, "apply_gradients": apply_gradients}[optimizers.applying_method(base)]


def _apply(
    optimizer: Any, grads: List[Any], sources: List[Any], update: Callable[[List[Any]], Any]
) -> Any:
    reducer = reducer_of(optimizer)
    if reducer:
        updated = [source for grad, source in zip(grads, sources) if grad is not None]
        table_updates.check(optimizer, updated, reducer.options)
        update = clipping.before(update, optimizer, reducer.exchange, sources)
        update = old_clipping.before(update, optimizer)
    if reducer is None or reducer.is_applying or all(grad is None for grad in grads):
        return update(grads)
    scaled = reducer.exchange.scaled_by(lambda: optimizers.scale_to_undo(optimizer))
    with scaled, reducer.applying(optimizer, grads, sources) as (grads, passes):
        if not passes:
            return replica_check.checked(optimizer, reducer.exchange, sources, update)(grads)
        # A loss scaler, too, runs only on the last pass, so all passes of an update share a scale.
        optimizers.build(optimizer, sources)  # a branch of a cond cannot make variables
        counter = reducer.update_counter(optimizer)
        update = functools.partial(counter.run, optimizer, update)
        update = replica_check.checked(optimizer, reducer.exchange, sources, update)
        return update_on_last_pass(passes, grads, sources, update, counter.count_pass)
