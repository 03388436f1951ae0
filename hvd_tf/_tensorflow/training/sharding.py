"""Updates this rank's share of a variable with an optimizer's own rule, and gathers the rest.

The gather would mix the ranks' values if they differed, as they do until a script's first
broadcast. So the ranks compare them before each update, and otherwise each updates all of its own.
"""

import contextlib
import uuid
from typing import (
    Any,
    Callable,
    Collection,
    Dict,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    Tuple,
)

from hvd_tf._core.process_sets import id_of
from hvd_tf._core.training import combinations, sharding
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, shares
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training.exchange import GradientExchange

# Takes the shares of the gradient, of the weight and of the slots.
Rule = Callable[[Any, Any, List[Any]], Any]

V1_ELEMENTWISE = [
    v1.train.AdadeltaOptimizer,
    v1.train.AdagradDAOptimizer,
    v1.train.AdagradOptimizer,
    v1.train.AdamOptimizer,
    v1.train.FtrlOptimizer,
    v1.train.GradientDescentOptimizer,
    v1.train.MomentumOptimizer,
    v1.train.ProximalAdagradOptimizer,
    v1.train.ProximalGradientDescentOptimizer,
    v1.train.RMSPropOptimizer,
]
# What a subclass may override without changing the update of a dense gradient.
_HARMLESS = {"get_config", "from_config", "_apply_sparse", "_resource_apply_sparse"}


def is_elementwise(optimizer_class: type, known: Collection[type]) -> bool:
    """Whether it is one of the known classes, or a subclass that only adds to one."""
    for base in known:
        added = [each for each in optimizer_class.__mro__ if each not in base.__mro__]
        names = {name for each in added for name in vars(each) if not name.startswith("__")}
        overrides = [name for name in names - _HARMLESS if _is_code(getattr(base, name, None))]
        if issubclass(optimizer_class, base) and not overrides:
            return True
    return False


def check_elementwise(optimizer_class: type, known: Collection[type]) -> None:
    if not is_elementwise(optimizer_class, known):
        raise sharding.refusal(optimizer_class, {each.__name__ for each in known})


def _is_code(member: Any) -> bool:
    return callable(member) or isinstance(member, property)


@contextlib.contextmanager
def replaced(target: Any, attributes: Dict[str, Any]) -> Iterator[None]:
    """Sets attributes for a while, past any tracking of them."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class _Helpers(NamedTuple):
    weight: Any  # holding it keeps its id from being used again
    store: Any
    slot_shares: List[Any]


class _Planned(NamedTuple):
    key: keys.VariableKey
    is_fresh: bool


class Sharding:
    """One optimizer's. Kept apart from it, which would put the helpers into checkpoints."""

    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange = exchange
        # All by the id of a variable.
        self._helpers: Dict[int, _Helpers] = {}
        self._kept_whole: Dict[int, Any] = {}
        self._plan: Dict[int, _Planned] = {}

    def keep_whole(self, source: Any) -> None:
        self._kept_whole[id(compat.backing(source))] = source

    def _is_sparse(self, grad: Any, source: Any) -> bool:
        """If so, the variable stays whole: a sparse rule may leave the other rows alone."""
        if not isinstance(grad, tf.IndexedSlices):
            return False
        helpers = self._helpers.get(id(compat.backing(source)))
        if helpers and helpers.slot_shares:
            raise ValueError(
                f"The gradient of {compat.variable_path(source)!r} is sparse, but its state has "
                "been sharded for a dense one. Pass sparse_as_dense=True, or drop sharded=True."
            )
        self.keep_whole(source)
        return True

    def choose(self, grads: Sequence[Any], sources: Sequence[Any]) -> Set[int]:
        """The indices of the gradients whose updates are split."""
        options = self._exchange.options
        # Under a tf.distribute strategy, the rule gets other variables than these.
        if not (options.sharded and self._exchange.has_peers()) or tf.distribute.has_strategy():
            return set()
        if not tf.executing_eagerly() and compat.is_compiled_by_xla(v1.get_default_graph()):
            options.check(combinations.TENSORFLOW, combinations.XLA)
        return {
            i
            for i, (grad, source) in enumerate(zip(grads, sources))
            if grad is not None and (options.sparse_as_dense or not self._is_sparse(grad, source))
            if self._may_split(source)
        }

    def _may_split(self, source: Any) -> bool:
        weight = compat.backing(source)
        return (
            isinstance(weight, tf.Variable)
            and (weight.shape.num_elements() or 0) >= sharding.MIN_ELEMENTS
            and id(weight) not in self._kept_whole
            and not parts.of(weight)
            and not self._exchange.is_local(source)
            and not getattr(source, "overwrite_with_gradient", False)  # Keras 3's float8 scales
        )

    @contextlib.contextmanager
    def applying(
        self,
        grads: Sequence[Any],
        sources: Sequence[Any],
        names: Optional[Sequence[keys.VariableKey]],
        fresh: Collection[int],
    ) -> Iterator[None]:
        """Plans one ``apply_gradients``. Of the ``fresh`` gradients, only shares may be valid."""
        # One that is still sparse was reduced by something that ignores sparse_as_dense.
        split = [
            i for i in self.choose(grads, sources) if not self._is_sparse(grads[i], sources[i])
        ]
        if split:
            names = names or keys.of_variables(sources)
            self._plan = {
                id(compat.backing(sources[i])): _Planned(names[i], i in fresh) for i in split
            }
        try:
            yield
        finally:
            self._plan = {}

    def is_planned(self, weight: Any) -> bool:
        return id(compat.backing(weight)) in self._plan

    def update(self, grad: Any, weight: Any, slots: Sequence[Any], rule: Rule) -> Any:
        """Returns the op after which every rank has the whole new weight."""
        weight, slots = compat.backing(weight), list(map(compat.backing, slots))
        key, is_fresh = self._plan[id(weight)]
        set_id = id_of(self._exchange.options.process_set)

        def named(what: str) -> keys.VariableKey:
            return key._replace(base=f"{self._exchange.prefix()}{what} of {key.base}")

        if id(weight) not in self._helpers:
            slot_shares = [_helper(weight, "slot_share") for _ in slots]
            self._helpers[id(weight)] = _Helpers(weight, _helper(weight, "store"), slot_shares)
        _, store, slot_shares = self._helpers[id(weight)]
        share, token = _share_of(weight)
        with compat.colocate_with(weight):
            grad = tf.cast(grad, store.dtype)
            with tf.control_dependencies([grad]):
                receipt = shares.share_memory(store, weight, slots, named("state"), set_id, token)
        with compat.colocate_with(None, ignore_existing=True), tf.device("/cpu:0"):
            whole = tf.cast(receipt, tf.int32)
            is_split = 1 - whole
        with compat.colocate_with(weight):
            if is_fresh:
                grad = shares.gather(grad, [weight], named("whole gradient"), set_id, is_split)
            memory = shares.update(
                grad,
                weight,
                slots,
                store,
                [share, *slot_shares],
                set_id,
                whole,
                lambda grad_share: rule(grad_share, share, slot_shares),
            )
            gathered = shares.gather(memory, [weight, *slots], named("shares"), set_id, whole)
        return None if tf.executing_eagerly() else gathered.op

    def update_by_get_slot(
        self, optimizer: Any, grad: Any, weight: Any, slots: Dict[str, Any], apply: Any
    ) -> Any:
        """For an optimizer whose ``apply(grad, weight)`` finds its slots through ``get_slot``."""

        def rule(grad_share: Any, share: Any, slot_shares: List[Any]) -> Any:
            by_name = dict(zip(slots, slot_shares))
            with replaced(optimizer, {"get_slot": lambda _, name: by_name[name]}):
                return apply(grad_share, share)

        return self.update(grad, weight, list(slots.values()), rule)


def _share_of(weight: Any) -> Tuple[Any, str]:
    """The helper and the token that all of a weight's optimizers use.

    The helper's lock keeps their updates apart. Only in a v1 graph can these overlap at all.
    """
    if "_hvd_tf_share" not in vars(weight):
        token = "" if keys.v1_graph() is None else uuid.uuid4().hex
        vars(weight)["_hvd_tf_share"] = (_helper(weight, "share"), token)
    return vars(weight)["_hvd_tf_share"]


def _helper(weight: Any, name: str) -> Any:
    """A vector that is in no collection. Our ops give it its memory."""
    with tf.init_scope(), compat.colocate_with(weight, ignore_existing=True):
        empty = tf.zeros([0], weight.dtype.base_dtype)
        return compat.ResourceVariable(
            empty, trainable=False, collections=[], name=f"hvd_{name}", shape=[None]
        )
