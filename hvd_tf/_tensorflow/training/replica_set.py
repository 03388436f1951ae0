"""What one optimizer keeps the same on all ranks, and the check that it is.

The check runs in Python, between two steps. ``ops/countdown.py`` says how it gets there.
"""

import abc
import collections
import itertools
import warnings
import weakref
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Set, Tuple

from hvd_tf._core import job
from hvd_tf._core.process_sets import id_of
from hvd_tf._core.training import replicas
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import estimator, runs, tf, v1
from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.ops.countdown import Countdown
from hvd_tf._tensorflow.reduced_gradients import values_of
from hvd_tf._tensorflow.tables import parts, restoring
from hvd_tf._tensorflow.training import sums, variable_marks, variable_names, variable_values
from hvd_tf._tensorflow.training.equalizer import Equalizer, bytes_of
from hvd_tf._tensorflow.training.rounds import Rounds

# A step touches few rows of a table, but a check reads all. So many bytes add one period.
_TABLE_BYTES_PER_PERIOD = 4 << 20
# Ranks end a step together, but one may be in a call of more updates, and wait there for this
# rank's next step or its join. After so long, the check is left out.
_PATIENCE_SECONDS = 5.0

_by_number: "weakref.WeakValueDictionary[int, Replicas]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Replicas(abc.ABC):
    """One optimizer's variables and state, in one v1 graph or in the eager program."""

    # An elastic job's workers count alike only from a sync of their state, in this membership.
    _synced_in: Any = None

    @classmethod
    def of(cls, optimizer: Any, exchange: Any) -> Any:
        """A graph holds on to them, since a script often keeps only the train op."""
        home = runs.attachments(keys.v1_graph() or exchange)
        if exchange not in home:
            home[exchange] = cls(optimizer, exchange)
        return home[exchange]

    def __init__(self, optimizer: Any, exchange: Any) -> None:
        self.optimizer, self.exchange, self.options = optimizer, exchange, exchange.options
        self.graph, self.prefix = keys.v1_graph(), exchange.prefix()
        self.number = next(_numbers)
        self.lists: List[List[Any]] = []  # of variables, as the optimizer was given them
        self._listed: Set[int] = set()
        self._is_sparse: Dict[int, bool] = {}  # by the ids of the variables that are updated
        self._rounds: Dict[Any, Rounds] = {}
        self._reported: Set[str] = set()
        self._countdown = Countdown(self._on_due, self.order)
        self._alarm = 1  # the count of passes at which the countdown ends
        _by_number[self.number] = self

    @abc.abstractmethod
    def slots_of(self, variable: Any) -> Dict[str, Any]:
        """By their names."""

    @abc.abstractmethod
    def other_state(self) -> Dict[str, Any]:
        """The optimizer's variables that are no slots, by names that all ranks share."""

    @abc.abstractmethod
    def build(self, variables: List[Any]) -> None:
        """Makes the state of an eager optimizer that has not been given these variables yet."""

    @abc.abstractmethod
    def pass_counters(self) -> List[Any]:
        """The variables that count backward passes up to the next update."""

    def buffers(self) -> Dict[str, Any]:
        """The model's other variables, if known. They may differ, but a ``join`` copies them."""
        return {}

    def keys_of(self, variables: Sequence[Any]) -> List[keys.VariableKey]:
        """Those by which the ranks pair the gradients."""
        return keys.of_variables(variables)

    def is_shared(self, variable: Any) -> bool:
        noted = variable_marks.sharing(variable).get(id_of(self.options.process_set), True)
        return noted and not self.exchange.is_local(variable) and not parts.of(variable)

    def add(self, sources: Sequence[Any]) -> bool:
        """Returns whether any of these variables is new."""
        ids = [id(compat.backing(each)) for each in sources]
        if self._listed.issuperset(ids):
            return False
        self._listed.update(ids)
        self.lists.append(list(sources))
        return True

    def is_in_use(self) -> bool:
        """Its process set may have been removed."""
        return self.options.process_set.process_set_id is not None and self.exchange.has_peers()

    def has_any(self, variables: Sequence[Any]) -> bool:
        return not self._listed.isdisjoint(id(compat.backing(each)) for each in variables)

    def unfinished_passes(self, session: Any) -> int:
        return int(sum(variable_values.read(self.pass_counters(), session)))

    def counted(self, grads: Sequence[Any], sources: Sequence[Any]) -> List[Any]:
        """The gradients of one update. Using them counts it."""
        grads = list(grads)
        present = [i for i, grad in enumerate(grads) if grad is not None]
        # Under a tf.distribute strategy, a variable stands for several.
        if not present or not self.exchange.has_peers() or tf.distribute.has_strategy():
            return grads
        self.add(sources)
        for i in present:
            is_sparse = isinstance(grads[i], tf.IndexedSlices)
            self._is_sparse[id(compat.backing(sources[i]))] = is_sparse
        if tf.executing_eagerly():
            self._countdown.tick(self.options.passes)
            return grads
        # It follows a reduced gradient, so that a step counts on all ranks or on none.
        last = next((i for i in reversed(present) if self.is_shared(sources[i])), present[-1])
        for i in present:  # Keras needs all in one graph, and this may be the branch of a cond
            grads[i] = sums.with_values(grads[i], _in_this_graph)
        grads[last] = sums.with_values(grads[last], self._after_tick)
        return grads

    def _after_tick(self, values: Any) -> Any:
        with tf.device(values.device or None):
            values = tf.identity(values)  # which still runs if the script feeds the gradient
            with tf.control_dependencies([values]):
                tick = self._countdown.tick(self.options.passes)
            with tf.control_dependencies([tick]):
                return tf.identity(values)

    def in_rounds(
        self, update: Callable[[], Any], grads: Sequence[Any], sources: Sequence[Any]
    ) -> Tuple[Any, Any]:
        """As ``Rounds.around``. The op is None if there is nothing to combine."""
        # Outside a v1 graph, a weight that this step leaves out may be in the next.
        chosen = [
            i
            for i, (grad, source) in enumerate(zip(grads, sources))
            if (grad is not None or self.graph is None) and self.is_shared(source)
            if compat.backing(source).dtype.is_floating or compat.backing(source).dtype.is_complex
        ]
        if self.options.sync_every == 1 or not (chosen and self.exchange.has_peers()):
            return update(), None
        if tf.distribute.has_strategy():
            raise ValueError("sync_every cannot go with a tf.distribute strategy.")
        # In a v1 graph each update has its own, since several may be part of one run.
        ids = frozenset(id(compat.backing(sources[i])) for i in chosen)
        key = ids if self.graph is None else len(self._rounds)
        if key not in self._rounds:
            names = self.keys_of(sources)
            # A read of a table that gets sparse updates would copy it.
            dense = [i for i in chosen if not isinstance(grads[i], (tf.IndexedSlices, type(None)))]
            self._rounds[key] = Rounds(
                self.options,
                self.exchange.reducer,
                self.prefix,
                [sources[i] for i in chosen],
                [names[i] for i in chosen],
                [sources[i] for i in dense],
            )
            if self.graph is not None:
                estimator.before_last_save(finish_rounds)
        return self._rounds[key].around(update, [values_of(x) for x in grads if x is not None])

    def rounds(self) -> List[Rounds]:
        """In an order that the ranks share."""
        return sorted(self._rounds.values(), key=lambda each: each.name)

    def after_update(self) -> None:
        if tf.executing_eagerly():
            self._countdown.act_if_due()

    @property
    def schedule(self) -> Tuple[int, int]:
        """The passes so far, and those after which the next check comes."""
        return self._alarm - self._countdown.remaining.value, self._alarm

    @schedule.setter
    def schedule(self, counts: Tuple[int, int]) -> None:
        passes, self._alarm = counts
        self._countdown.remaining.value = self._alarm - passes

    def restart(self) -> None:
        self.schedule = 0, 1

    def signature(self) -> Tuple[Any, ...]:
        """With the process set and the prefix, it tells this optimizer's model from others."""
        return tuple(sorted(map(tuple, self.keys_of(self.lists[0])))) if self.lists else ()

    def order(self) -> Tuple[Any, ...]:
        return (self.options.process_set.ranks, self.prefix, self.signature(), self.number)

    def named(self) -> Dict[str, Any]:
        """The variables that all ranks hold alike, by names that they share."""
        found, seen = {}, set()
        uses: collections.Counter[str] = collections.Counter()
        for sources in self.lists:
            for key, source in zip(self.keys_of(sources), sources):
                variable = compat.backing(source)
                if id(variable) in seen or not is_plain(variable):
                    continue
                seen.add(id(variable))
                name = key.path if key.base == key.path else f"{key.path} ({key.base})"
                uses[name] += 1
                if self.is_shared(source):
                    found[name if uses[name] == 1 else f"{name} #{uses[name]}"] = source
        return found

    def slots(self, named: Dict[str, Any]) -> Dict[str, Any]:
        return {
            f"{name}/{kind}": slot
            for name, source in named.items()
            for kind, slot in self.slots_of(source).items()
        }

    def equalizer(self, session: Any) -> Equalizer:
        name = f"{self.prefix}replicas of {self.signature()[0][0]}"
        return Equalizer(name, id_of(self.options.process_set), session)

    def _on_due(self, session: Any) -> None:
        passes, alarm = self.schedule
        first, period = (x * self.options.passes for x in (replicas.FIRST_CHECK, replicas.PERIOD))
        if alarm == 1:  # the first run may hold many updates, and a broadcast may follow it
            self.schedule = passes, max(passes + 1, first)
            return
        later = passes - (passes - first) % period
        self.schedule = passes, later + period
        is_aligned = not job.current().is_elastic or Replicas._synced_in is job.current()
        # With sync_every the weights are meant to differ, and each round makes them equal.
        if self.options.check_replicas and is_aligned and self.exchange.reduces_gradients():
            self.schedule = passes, later + period * self._check(session)

    def _check(self, session: Any) -> int:
        """Returns the number of periods until the next check."""
        equalizer = self.equalizer(session)
        if not equalizer.meet(_PATIENCE_SECONDS):
            return 1
        named = {x: v for x, v in self.named().items() if id(compat.backing(v)) in self._is_sparse}
        tables = [x for x in map(compat.backing, named.values()) if self._is_sparse[id(x)]]
        facts = equalizer.gather((_root_of(named.values()), sum(map(bytes_of, tables))))
        root, table_bytes = facts[min(facts)]
        root = root if root in facts else min(facts)

        # The root's weights would hide that it restored alone, and the others' rows are fresh.
        trained = {part.key[:2] for part in parts.among([x for each in self.lists for x in each])}
        found = parts.in_graph(self.graph).items()  # a graph's frozen tables are this model's too
        in_use = [part for key, part in found if self.graph is not None or key[:2] in trained]
        if in_use:
            restoring.check(in_use, session)
        differing = equalizer.equalize(paired(named), root)
        if differing:
            repaired = {x: v for x, v in named.items() if _key(x, v) in differing}
            state = self.slots(repaired)
            if any(differing.values()):
                state.update(self.other_state())
            equalizer.equalize(paired(state), root)
            if job.rank() == min(facts):
                self._warn([x for x, v in repaired.items() if differing[_key(x, v)]], root)
        return 1 + table_bytes // _TABLE_BYTES_PER_PERIOD

    def _warn(self, names: List[str], root: int) -> None:
        if not self._reported.issuperset(names):
            self._reported.update(names)
            listed = ", ".join(names[: replicas.SHOWN])
            warnings.warn(replicas.REPAIRED.format(len(names), root, listed), stacklevel=2)


def _in_this_graph(values: Any) -> Any:
    values = tf.convert_to_tensor(values)
    is_here = not hasattr(values, "numpy") and values.graph is v1.get_default_graph()
    return values if is_here else tf.identity(values)


def is_plain(variable: Any) -> bool:
    """Whether it is a variable of numbers, with a fixed shape."""
    if not isinstance(variable, tf.Variable) or not variable.shape.is_fully_defined():
        return False
    dtype = variable.dtype.base_dtype
    return dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool


def _key(name: str, source: Any) -> str:
    return f"{name}: {variable_names.kind_of(compat.backing(source))}"


def paired(named: Dict[str, Any]) -> Dict[str, Any]:
    """TensorFlow's variables, by keys that pair only those of one dtype and shape."""
    backings = {name: compat.backing(source) for name, source in named.items()}
    return {_key(name, each): each for name, each in backings.items() if is_plain(each)}


def _root_of(variables: Iterable[Any]) -> Optional[int]:
    """The rank that the script has broadcast from."""
    return next((x.root_rank for x in map(variable_marks.broadcast_of, variables) if x), None)


def in_graph(graph: Any) -> List[Replicas]:
    """Oldest first. ``graph`` is None for the eager program."""
    return [each for each in _alive() if each.graph is graph]


def _alive() -> List[Replicas]:
    """From a copy, since another thread may be making an optimizer."""
    return list(filter(None, (reference() for reference in _by_number.valuerefs())))


def finish_rounds(
    session: Any, variables: Optional[Sequence[Any]] = None, even_if_empty: bool = False
) -> bool:
    """Combines what ``sync_every`` has left uncombined, and returns whether there was any.

    ``session`` is None for the eager program. ``variables`` choose among the optimizers.
    """
    stepping = [x for x in in_graph(session and session.graph) if x.rounds() and x.is_in_use()]
    unfinished = [
        rounds
        for each in sorted(stepping, key=Replicas.order)
        if variables is None or each.has_any(variables)
        for rounds in each.rounds()
        if even_if_empty or rounds.progress(session).updates
    ]
    for rounds in unfinished:
        rounds.finish(session)
    return bool(unfinished)


def restart_after_broadcast(variables: Sequence[Any], process_set: Any) -> None:
    """The root may have loaded its model again, with a new optimizer that counts from 0."""
    for each in in_graph(keys.v1_graph()):
        if each.has_any(variables) and {*each.options.process_set.ranks} <= {*process_set.ranks}:
            each.restart()


def local_state(graph: Any, variables: Sequence[Any]) -> Set[int]:
    """The ids of the variables that each rank trains for itself, and of their slots."""
    optimizers = in_graph(graph)
    local = [
        variable
        for variable in variables
        if not all(variable_marks.sharing(variable).values())
        or any(each.exchange.is_local(variable) for each in optimizers)
        if not parts.of(variable)
    ]
    slots = [slot for each in optimizers for x in local for slot in each.slots_of(x).values()]
    return set(map(id, [*local, *slots]))


def restart_all() -> None:
    """Follows the sync of an elastic state, since a new worker counts from its own start."""
    Replicas._synced_in = job.current()
    for each in _alive():
        each.restart()
