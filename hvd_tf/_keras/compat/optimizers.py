"""One view of the optimizers of every Keras."""

import contextlib
import functools
import inspect
import re
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set

from hvd_tf._keras.compat import IS_KERAS_3, IS_TENSORFLOW_1, keras
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf

# Keras 3's takes two lists, and the others' takes pairs.
APPLYING_METHOD = "apply" if IS_KERAS_3 else "apply_gradients"
# The attribute that gives the place of each of the model's variables in the lists of slots.
_PLACES = "_trainable_variables_indices" if IS_KERAS_3 else "_index_dict"
_DEFAULT_AGGREGATOR = "all_reduce_sum_gradients"
# The options that act on weights or settings, or that only scale each element of a gradient.
_HARMLESS_OPTIONS = {
    *("name", "learning_rate", "weight_decay", "jit_compile", "loss_scale_factor"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency"),
}


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "get_config") and (
        hasattr(value, "apply_gradients") or hasattr(value, "get_gradients")
    )


def loss_scaler_classes() -> List[Any]:
    if IS_TENSORFLOW_1:
        return [keras.mixed_precision.experimental.LossScaleOptimizer]
    public = keras.mixed_precision.LossScaleOptimizer
    # Keras 2's public class is abstract, and has a subclass for each kind of optimizer.
    return [public] if IS_KERAS_3 else public.__subclasses__()


def innermost(optimizer: Any) -> Any:
    """The optimizer that a loss scaler wraps, or else this one."""
    if not issubclass(type(optimizer), tuple(loss_scaler_classes())):
        return optimizer
    return optimizer._optimizer if IS_TENSORFLOW_1 else optimizer.inner_optimizer


def computing_methods(optimizer_class: Any) -> List[str]:
    """The methods that compute gradients and do not call each other. Keras 3 has none."""
    if hasattr(optimizer_class, "compute_gradients"):
        return ["compute_gradients"]
    return [x for x in ("_compute_gradients", "get_gradients") if hasattr(optimizer_class, x)]


def variables_to_update(optimizer: Any, given: Any) -> List[Any]:
    """Keras 3's ``apply`` defaults to the variables that the optimizer was built with."""
    return list(optimizer._trainable_variables if given is None else given)


def _is_legacy(optimizer: Any) -> bool:
    return "_hyper" in vars(optimizer)


def rename(optimizer: Any, name: Optional[str]) -> None:
    """Puts a name that the user gave into the config, where ``load_model`` finds it again."""
    vars(optimizer)["_name"] = name or f"Distributed{type(optimizer).__name__}"
    if name:
        inner = innermost(optimizer)
        vars(inner)["_name" if _is_legacy(inner) else "name"] = name.replace("/", "_")


def given_name(optimizer: Any) -> Optional[str]:
    """The optimizer's name, unless it was made from the name of its class."""
    inner = innermost(optimizer)
    name = vars(inner).get("_name" if _is_legacy(inner) else "name") or ""
    stem = re.sub(r"^distributed|(_\d+)+$|_", "", name.lower())
    made_up = {"", *(each.__name__.lower().replace("_", "") for each in type(inner).__mro__)}
    return None if stem in made_up else name


@contextlib.contextmanager
def clipping_deferred(optimizer: Any) -> Iterator[Callable[[Any], Any]]:
    """TensorFlow 1.15 clips while it computes gradients. Yields a function that does it later."""
    names = ("clipnorm", "clipvalue") if IS_TENSORFLOW_1 else ()
    limits = {name: vars(optimizer).pop(name) for name in names if name in vars(optimizer)}

    def clip(grad: Any) -> Any:
        if grad is not None and "clipnorm" in limits:
            grad = tf.clip_by_norm(grad, limits["clipnorm"])
        if grad is not None and "clipvalue" in limits:
            grad = tf.clip_by_value(grad, -limits["clipvalue"], limits["clipvalue"])
        return grad

    try:
        yield clip
    finally:
        vars(optimizer).update(limits)


def build(optimizer: Any, weights: Sequence[Any]) -> None:
    """Makes the optimizer's variables, if they do not exist yet."""
    inner = innermost(optimizer)
    if IS_KERAS_3:
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(weights)
            optimizer.built = True
    elif hasattr(inner, "_create_all_weights"):
        with tf.init_scope(), tf.name_scope(inner._name):
            inner._create_all_weights(weights)
    elif hasattr(inner, "build"):
        with tf.init_scope(), tf.name_scope(inner.name or "optimizer"):
            inner.build(weights)


def build_for(optimizer: Any, model: Any) -> None:
    """``build``, also for 1.15's optimizers, which have no method for it."""
    inner = innermost(optimizer)
    if not (IS_TENSORFLOW_1 and _is_legacy(inner)):
        return build(optimizer, model.trainable_weights)
    with tf.name_scope(inner._name):
        _ = inner.iterations
        inner._create_hypers()
        inner._create_slots(model.trainable_weights)


def iterations_of(optimizer: Any) -> Any:
    """TensorFlow's variable that counts the steps. A legacy optimizer makes it on first use."""
    inner = innermost(optimizer)
    if not _is_legacy(inner):
        return compat.backing(inner._iterations)
    with tf.init_scope(), tf.name_scope(inner._name):
        return inner.iterations


@contextlib.contextmanager
def counting_by(optimizer: Any, counter: Any) -> Iterator[None]:
    """Has the rule read and advance this variable. The learning rate still gets ``iterations``."""
    inner = innermost(optimizer)
    own = vars(inner)
    iterations = own["_iterations"]
    name = "_get_current_learning_rate" if IS_KERAS_3 else "_compute_current_learning_rate"
    name = "_decayed_lr" if _is_legacy(inner) else name
    method = getattr(inner, name)

    def rate(*args: Any) -> Any:
        before, own["_iterations"] = own["_iterations"], iterations
        try:
            return method(*args)
        finally:
            own["_iterations"] = before

    own.update({"_iterations": counter, name: compat.entry_point(rate)})
    try:
        yield
    finally:
        own["_iterations"] = iterations
        del own[name]


def loss_scale_state(optimizer: Any) -> Any:
    """Before Keras 3, a dynamic loss scale keeps its variables in an object of their own."""
    state = vars(optimizer).get("_loss_scale")
    return state if hasattr(state, "_weights") else None


def variables_of(optimizer: Any) -> List[Any]:
    """All of its state. Keras 2's ``variables`` leaves out the learning rate and the loss scale."""
    inner = innermost(optimizer)
    listed = getattr(optimizer if IS_KERAS_3 else inner, "variables", [])
    found = list(listed if isinstance(listed, list) else listed())
    found += [value for name, value in sorted(vars(inner).items()) if name.startswith("_")]
    # A legacy optimizer keeps a variable that the user gave as a rate. This tells its own from it.
    found += [
        value
        for _, value in sorted(vars(inner).get("_hyper", {}).items())
        if getattr(value, "aggregation", None) == tf.VariableAggregation.ONLY_FIRST_REPLICA
    ]
    if loss_scale_state(optimizer) is not None:
        found += loss_scale_state(optimizer)._weights.values()
    return list({id(each): each for each in found if compat.is_variable(each)}.values())


def slots_of(optimizer: Any, variable: Any) -> List[Any]:
    """The optimizer's variables that belong to one variable of the model."""
    return list(named_slots(optimizer, variable).values())


def named_slots(optimizer: Any, variable: Any) -> Dict[str, Any]:
    """By the name of the slot in a legacy optimizer, and otherwise by that of its attribute."""
    if _is_legacy(optimizer):
        key = variable._shared_name if variable._in_graph_mode else variable._unique_id
        return dict(optimizer._slots.get(key, {}))
    places = vars(optimizer).get(_PLACES) or {}
    place = places.get(optimizer._var_key(variable)) if places else None
    # Each kind of slot is a list in the order of the model's variables.
    return {
        name: x[place]
        for name, x in vars(optimizer).items()
        if place is not None and isinstance(x, list) and len(x) == len(places)
        if not re.fullmatch(r"(_trainable)?_variables|_self_.*", name)
        if compat.is_variable(x[place])
    }


def slots_of_rule(optimizer: Any, variable: Any) -> Dict[str, Any]:
    """The named slots that ``update_step`` uses. The base class updates the others."""
    others = ("_model_variables_moving_average", "_accumulated_gradients")
    return {name: x for name, x in named_slots(optimizer, variable).items() if name not in others}


def with_only(optimizer: Any, variable: Any, slots: Dict[str, Any]) -> Dict[str, Any]:
    """The attributes with which ``update_step`` knows only this variable and these slots."""
    return {_PLACES: {optimizer._var_key(variable): 0}, **{k: [x] for k, x in slots.items()}}


def elementwise_classes() -> List[Any]:
    """The optimizers whose rule updates each element from that element's own state."""
    names = "Adadelta Adagrad Adam AdamW Adamax Ftrl Lion Nadam RMSprop SGD"
    modules = [keras.optimizers]
    if not IS_KERAS_3 and not IS_TENSORFLOW_1:
        modules.append(keras.optimizers.legacy)
    return [getattr(module, x) for module in modules for x in names.split() if hasattr(module, x)]


def stepping_methods(optimizer_class: Any) -> List[str]:
    """The methods that both compute and apply gradients. Keras 3 has none."""
    return [x for x in ("minimize", "get_updates") if hasattr(optimizer_class, x)]


def global_norm_limit(optimizer: Any) -> Any:
    """For the gradients as the optimizer gets them, or None. A loss scaler does not clip."""
    if IS_TENSORFLOW_1 or optimizer is not innermost(optimizer) or not optimizer.global_clipnorm:
        return None
    return optimizer.global_clipnorm * (IS_KERAS_3 and optimizer.loss_scale_factor or 1)


def is_content_with_shares(optimizer: Any) -> bool:
    """Whether nothing but the rule looks at the gradients that the optimizer is to apply."""
    return optimizer is innermost(optimizer) and _has_only_harmless_options(optimizer)


def _has_only_harmless_options(optimizer: Any) -> bool:
    """An option that a later Keras adds is taken to look at gradients, unless it is unset."""
    if not _is_legacy(optimizer):
        # An option that is stored under another name counts as set.
        return not any(getattr(optimizer, name, True) for name in _doubtful_options())
    if IS_TENSORFLOW_1:  # it has these attributes only if they are set
        return not {"clipnorm", "clipvalue"} & vars(optimizer).keys()
    # Legacy optimizers get no new options.
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    is_default = getattr(optimizer.gradient_aggregator, "__name__", "") == _DEFAULT_AGGREGATOR
    return is_default and not (clips or optimizer.gradient_transformers)


@functools.lru_cache(maxsize=None)
def _doubtful_options() -> Set[str]:
    """The options that all of this Keras' optimizers take, less the harmless ones."""
    return {
        name
        for base in keras.optimizers.Optimizer.__mro__
        for name, parameter in inspect.signature(base.__init__).parameters.items()
        if parameter.default is not parameter.empty and name not in _HARMLESS_OPTIONS
    }


def sums_repeated_rows(optimizer: Any) -> bool:
    """Whether the update is the same if a sparse gradient's repeated rows are merged first."""
    inner = innermost(optimizer)
    # Keras 2 sums them after it has clipped them. Keras 3 does not, and only its SGD is linear.
    known = [keras.optimizers.SGD] if IS_KERAS_3 else elementwise_classes()
    return (
        inner._hvd_tf_base in known
        and APPLYING_METHOD not in vars(inner)
        and _has_only_harmless_options(inner)
    )


def momentum_buffers(optimizer: Any) -> List[Any]:
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", None) or []
    return [buffer for buffer in found if buffer is not None]


def has_schedule(optimizer: Any) -> bool:
    rate = getattr(optimizer, "_learning_rate", None)
    rate = optimizer.learning_rate if rate is None else rate
    return isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
