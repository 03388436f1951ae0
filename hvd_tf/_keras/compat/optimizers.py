"""One view of the optimizers of every Keras. They are of four kinds:

- Symbolic: those of the standalone Keras. They only build a graph's updates, in ``get_updates``.
- Legacy: the usual ones of ``tf.keras`` up to 2.10, and ``keras.optimizers.legacy`` after that.
- Those of ``tf.keras`` from 2.11 on, which 2.9 and 2.10 have as "experimental".
- Those of Keras 3.
"""

import contextlib
import functools
import inspect
import re
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set

from hvd_tf._keras.compat import Keras, keras_of, keras_of_class
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training.sharding import replaced

_ELEMENTWISE = {
    *("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("Ftrl", "Lion", "Nadam", "RMSprop", "SGD"),
}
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


def is_symbolic(optimizer: Any) -> bool:
    return hasattr(optimizer, "get_updates") and not hasattr(optimizer, "apply_gradients")


def applying_method(optimizer_class: Any) -> str:
    """Keras 3's takes two lists, and the others' takes pairs."""
    return "apply" if keras_of_class(optimizer_class).is_3 else "apply_gradients"


@functools.lru_cache(maxsize=None)
def loss_scaler_classes(keras: Keras) -> List[Any]:
    if keras.is_standalone:
        return []
    folder = "mixed_precision" if keras.version >= (2, 4) else "mixed_precision.experimental"
    module = keras.module(f"{'optimizers' if keras.is_3 else folder}.loss_scale_optimizer")
    # Keras 2 has one for each kind of optimizer.
    has_second = keras.version >= (2, 8) and not keras.is_3
    return [module.LossScaleOptimizer, *([module.LossScaleOptimizerV3] if has_second else [])]


def innermost(optimizer: Any) -> Any:
    """The optimizer that a loss scaler wraps, or else this one."""
    keras = keras_of(optimizer)
    if not issubclass(type(optimizer), tuple(loss_scaler_classes(keras))):
        return optimizer
    return optimizer.inner_optimizer if keras.version >= (2, 4) else optimizer._optimizer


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


def _name_attribute(optimizer: Any) -> str:
    is_public = not _is_legacy(optimizer) and keras_of(optimizer).version >= (2, 10)
    return "name" if is_public else "_name"


def rename(optimizer: Any, name: Optional[str]) -> None:
    """Puts a name that the user gave into the config, where ``load_model`` finds it again."""
    vars(optimizer)["_name"] = name or f"Distributed{type(optimizer).__name__}"
    if name:
        inner = innermost(optimizer)
        vars(inner)[_name_attribute(inner)] = name.replace("/", "_")


def given_name(optimizer: Any) -> Optional[str]:
    """The optimizer's name, unless it was made from the name of its class."""
    inner = innermost(optimizer)
    name = vars(inner).get(_name_attribute(inner)) or ""
    stem = re.sub(r"^distributed|(_\d+)+$|_", "", name.lower())
    made_up = {"", *(each.__name__.lower().replace("_", "") for each in type(inner).__mro__)}
    return None if stem in made_up else name


def early_limits(optimizer: Any) -> Dict[str, Any]:
    """The ``clipnorm`` and ``clipvalue`` that act while gradients are computed, as before 2.4."""
    keras = keras_of(optimizer)
    if not (is_symbolic(optimizer) or keras.version < (2, 4)):
        return {}
    limits = {name: vars(optimizer).get(name) for name in ("clipnorm", "clipvalue")}
    return {k: x for k, x in limits.items() if x is not None and (x > 0 or not keras.is_standalone)}


def build(optimizer: Any, weights: Sequence[Any]) -> None:
    """Makes the optimizer's variables, if they do not exist yet."""
    inner, keras = innermost(optimizer), keras_of(optimizer)
    if keras.is_3:
        if optimizer is not None and not optimizer.built:
            with keras.backend.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(weights)
            optimizer.built = True
    elif hasattr(inner, "_create_all_weights"):
        with tf.init_scope(), tf.name_scope(inner._name):
            inner._create_all_weights(weights)
    elif hasattr(inner, "_create_hypers"):  # before 2.2
        with tf.init_scope(), tf.name_scope(inner._name):
            _ = inner.iterations
            inner._create_hypers()
            inner._create_slots(weights)
    elif hasattr(inner, "build"):
        with tf.init_scope(), tf.name_scope(inner.name or "optimizer"):
            inner.build(weights)


def build_for(optimizer: Any, model: Any) -> None:
    """``build``, also for a symbolic optimizer, which makes its variables with its updates."""
    if not is_symbolic(optimizer):
        # In graph mode and before 2.2, a model trains what was trainable when it was compiled.
        is_compiled = (
            vars(model).get("_collected_trainable_weights") and optimizer is model.optimizer
        )
        weights = model._collected_trainable_weights if is_compiled else model.trainable_weights
        build(optimizer, list(weights))
    elif optimizer is model.optimizer:
        model._make_train_function()


def _iterations_attribute(optimizer: Any) -> str:
    return "iterations" if "iterations" in vars(optimizer) else "_iterations"  # as in early Keras 3


def iterations_of(optimizer: Any) -> Any:
    """TensorFlow's variable that counts the steps. A legacy optimizer makes it on first use."""
    inner = innermost(optimizer)
    if not _is_legacy(inner):
        return compat.backing(getattr(inner, _iterations_attribute(inner)))
    with tf.init_scope(), tf.name_scope(inner._name):
        return inner.iterations


@contextlib.contextmanager
def counting_by(optimizer: Any, counter: Any) -> Iterator[None]:
    """Has the rule read and advance this variable. The learning rate still gets ``iterations``."""
    inner = innermost(optimizer)
    attribute = _iterations_attribute(inner)
    with replaced(inner, {attribute: counter, **_rate_by(inner, vars(inner)[attribute])}):
        yield


def _rate_by(optimizer: Any, iterations: Any) -> Dict[str, Any]:
    """The attributes with which the optimizer takes its learning rate from this count."""
    own, keras = vars(optimizer), keras_of(optimizer)
    if not _is_legacy(optimizer) and keras.version < (2, 11):  # it has no method for that
        schedule = optimizer._learning_rate
        if not has_schedule(optimizer):
            return {}
        members = {"__call__": compat.entry_point(lambda _, step: schedule(iterations))}
        return {"_learning_rate": type("Schedule", (_schedule_class(keras),), members)()}
    name = "_get_current_learning_rate" if keras.is_3 else "_compute_current_learning_rate"
    name = "_decayed_lr" if _is_legacy(optimizer) else name
    method, attribute = getattr(optimizer, name), _iterations_attribute(optimizer)

    def rate(*args: Any) -> Any:
        before, own[attribute] = own[attribute], iterations
        try:
            return method(*args)
        finally:
            own[attribute] = before

    return {name: compat.entry_point(rate)}


def scale_to_undo(optimizer: Any) -> Any:
    """What it divides the gradients by as it applies them, or None. Only Keras 3's scaler does."""
    is_scaler = keras_of(optimizer).is_3 and optimizer is not innermost(optimizer)
    return optimizer.scale_loss(tf.constant(1.0)) if is_scaler else None


def loss_scale_state(optimizer: Any) -> Any:
    """Before Keras 3, a dynamic loss scale keeps its variables in an object of their own."""
    state = vars(optimizer).get("_loss_scale")
    return state if hasattr(state, "_weights") else None


def variables_of(optimizer: Any) -> List[Any]:
    """All of its state. Keras 2's ``variables`` leaves out the learning rate and the loss scale."""
    inner = innermost(optimizer)
    if is_symbolic(inner):  # one that wraps a v1 optimizer has no list
        own = [*vars(inner).get("weights", []), *(x for _, x in sorted(vars(inner).items()))]
        return list({id(each): each for each in own if compat.is_variable(each)}.values())
    listed = getattr(optimizer if keras_of(optimizer).is_3 else inner, "variables", [])
    found = list(listed if isinstance(listed, (list, tuple)) else listed())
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
    if is_symbolic(optimizer):
        return _symbolic_slots(optimizer, variable)
    places = vars(optimizer).get(_places_attribute(optimizer)) or {}
    place = places.get(optimizer._var_key(variable)) if places else None
    # Each kind of slot is a list in the order of the model's variables.
    return {
        name: x[place]
        for name, x in vars(optimizer).items()
        if place is not None and isinstance(x, list) and len(x) == len(places)
        if not re.fullmatch(r"(_trainable)?_variables|_self_.*", name)
        if compat.is_variable(x[place])
    }


def _places_attribute(optimizer: Any) -> str:
    """It gives the place of each of the model's variables in the lists of slots."""
    return "_trainable_variables_indices" if keras_of(optimizer).is_3 else "_index_dict"


def note_updated(optimizer: Any, variables: Sequence[Any]) -> None:
    """A symbolic optimizer does not remember which variables it has made its slots for."""
    vars(optimizer)["_hvd_tf_updated"] = list(variables)


def _symbolic_slots(optimizer: Any, variable: Any) -> Dict[str, Any]:
    """Its ``weights`` end with one run for each kind of slot, in the order of the variables."""
    updated = vars(optimizer).get("_hvd_tf_updated", [])
    places = [i for i, each in enumerate(updated) if each is variable]
    if not places:
        return {}
    weights, count = optimizer.weights, len(updated)
    runs = [weights[end - count : end] for end in range(len(weights), count - 1, -count)]
    shapes = [each.shape for each in updated]
    return {
        f"slot {number}": run[places[0]]
        for number, run in enumerate(runs)
        if [each.shape for each in run] == shapes
    }


def slots_of_rule(optimizer: Any, variable: Any) -> Dict[str, Any]:
    """The named slots that ``update_step`` uses. The base class updates the others."""
    others = ("_model_variables_moving_average", "_accumulated_gradients")
    return {name: x for name, x in named_slots(optimizer, variable).items() if name not in others}


def with_only(optimizer: Any, variable: Any, share: Any, slots: Dict[str, Any]) -> Dict[str, Any]:
    """The attributes with which ``update_step`` knows only this share and these slots."""
    found: Dict[str, Any] = {name: [slot] for name, slot in slots.items()}
    found[_places_attribute(optimizer)] = {optimizer._var_key(share): 0}
    if hasattr(optimizer, "_use_weight_decay"):  # 2.10's AdamW asks it about the share
        decays = optimizer._use_weight_decay
        found["_use_weight_decay"] = compat.entry_point(lambda _: decays(variable))
    return found


def _base_of_its_kind(optimizer_class: Any) -> Any:
    """Keras' own ``Optimizer`` that this class derives from."""
    keras = keras_of_class(optimizer_class)
    bases = [x for x in optimizer_class.__mro__ if x.__name__ in ("Optimizer", "OptimizerV2")]
    return next(filter(keras.owns, reversed(bases)), optimizer_class)


def _descendants(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        if "_hvd_tf_base" not in vars(each):  # ours have the name and the module of their base
            yield from (each, *_descendants(each))


def own_classes(optimizer_class: Any) -> List[Any]:
    """The optimizers of this class's kind that come with its Keras."""
    keras, base = keras_of_class(optimizer_class), _base_of_its_kind(optimizer_class)
    return [x for x in _descendants(base) if keras.owns(x) and ".optimizer" in x.__module__]


@functools.lru_cache(maxsize=32)
def elementwise_classes(optimizer_class: Any) -> List[Any]:
    """Of ``own_classes``, those whose rule updates each element from that element's own state."""
    return [each for each in own_classes(optimizer_class) if each.__name__ in _ELEMENTWISE]


def all_elementwise_classes(keras: Keras) -> List[Any]:
    """Of every kind of optimizer in this Keras. Each kind has a loss scaler."""
    return [x for scaler in loss_scaler_classes(keras) for x in elementwise_classes(scaler)]


def stepping_methods(optimizer_class: Any) -> List[str]:
    """The methods that both compute and apply gradients. Keras 3 has none."""
    return [x for x in ("minimize", "get_updates") if hasattr(optimizer_class, x)]


def global_norm_limit(optimizer: Any) -> Any:
    """For the gradients as the optimizer gets them, or None. A loss scaler does not clip."""
    keras = keras_of(optimizer)
    if keras.is_standalone:  # its clipnorm is of all gradients together
        return early_limits(optimizer).get("clipnorm")
    if is_symbolic(optimizer) or keras.version < (2, 4) or optimizer is not innermost(optimizer):
        return None
    if not optimizer.global_clipnorm:
        return None
    return optimizer.global_clipnorm * (keras.is_3 and optimizer.loss_scale_factor or 1)


def is_content_with_shares(optimizer: Any) -> bool:
    """Whether nothing but the rule looks at the gradients that the optimizer is to apply."""
    return optimizer is innermost(optimizer) and _has_only_harmless_options(optimizer)


def _has_only_harmless_options(optimizer: Any) -> bool:
    """An option that a later Keras adds is taken to look at gradients, unless it is unset."""
    if is_symbolic(optimizer) or keras_of(optimizer).version < (2, 4):
        return not early_limits(optimizer)
    if not _is_legacy(optimizer):
        doubtful = _doubtful_options(_base_of_its_kind(type(optimizer)))
        # An option that is stored under another name counts as set.
        return not any(getattr(optimizer, name, True) for name in doubtful)
    # Legacy optimizers get no new options.
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    is_default = getattr(optimizer.gradient_aggregator, "__name__", "") == _DEFAULT_AGGREGATOR
    return is_default and not (clips or optimizer.gradient_transformers)


@functools.lru_cache(maxsize=None)
def _doubtful_options(optimizer_base: Any) -> Set[str]:
    """The options that all of this Keras' optimizers take, less the harmless ones."""
    return {
        name
        for base in optimizer_base.__mro__
        for name, parameter in inspect.signature(base.__init__).parameters.items()
        if parameter.default is not parameter.empty and name not in _HARMLESS_OPTIONS
    }


def sums_repeated_rows(optimizer: Any) -> bool:
    """Whether the update is the same if a sparse gradient's repeated rows are merged first."""
    inner = innermost(optimizer)
    base = inner._hvd_tf_base
    # Keras 2 sums them after it has clipped them. Keras 3 does not, and only its SGD is linear.
    # Nor do the experimental optimizers of 2.9.
    version = keras_of(inner).version
    sums = _is_legacy(inner) or (2, 10) <= version < (3,)
    return (
        base in elementwise_classes(base)
        and (sums or base.__name__ == "SGD")
        and applying_method(base) not in vars(inner)
        and _has_only_harmless_options(inner)
    )


def momentum_buffers(optimizer: Any) -> List[Any]:
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", None) or []
    return [buffer for buffer in found if buffer is not None]


def rate_of(optimizer: Any) -> Any:
    """The optimizers of the standalone Keras 2.2, and those written for it, call it ``lr``."""
    return optimizer.lr if is_symbolic(optimizer) else optimizer.learning_rate


def _schedule_class(keras: Keras) -> Any:
    folder = "optimizers.schedules" if keras.version >= (2, 9) else "optimizer_v2"
    return keras.module(f"{folder}.learning_rate_schedule").LearningRateSchedule


def has_schedule(optimizer: Any) -> bool:
    if is_symbolic(optimizer):
        return False
    rate = getattr(optimizer, "_learning_rate", None)
    rate = optimizer.learning_rate if rate is None else rate
    return isinstance(rate, _schedule_class(keras_of(optimizer)))
