"""Hands a session's training over to the next attempt, under ``hvdrun --max-restarts``.

A step is a run that has a collective and writes to a variable. When one fails, the variables that
it writes after all its collectives are untouched, and the others have been copied before it.
After a restart, the broadcast of the variables is followed by the survivor's values.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import sys
import threading
from typing import Any, Callable, Counter, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import numpy as np

from hvd_tf._core import job, objects
from hvd_tf._core.restarts import handover, inputs, position, python_state
from hvd_tf._core.restarts.handover import Obstacle
from hvd_tf._core.restarts.position import Expectation, Position
from hvd_tf._tensorflow.compat import estimator, runs, tf, v1
from hvd_tf._tensorflow.session.effects import Effects, is_counter
from hvd_tf._tensorflow.training import replica_set, variable_values, whole_steps

Run = Callable[..., Any]  # as ``runs.intercept_sessions`` gives it

_numbers = itertools.count(1)  # of the sessions that broadcast, which all ranks count alike
# Apart from its feeds, a hook has only these ways to change the training.
_ACTIONS = {"request_stop", "session", "run", "load", "OutOfRangeError", "StopIteration"}


class _Mark(NamedTuple):
    """The state between two steps."""

    steps: int
    values: Dict[str, np.ndarray]
    feeds: Any  # of the step that follows, if it has begun
    batches: Dict[str, int]  # by the op that has read them


class _Contents(NamedTuple):
    mark: _Mark
    entry: Expectation  # at the broadcast
    wanted: Expectation  # at the next step
    step: int  # the global one
    last_steps: List[int]  # of the StopAtStepHooks


class _Watch:
    """One session's."""

    def __init__(self) -> None:
        self._effects: Dict[Any, Effects] = {}
        self._owner: Optional[str] = None  # from the first broadcast on
        self._shared: Dict[str, Any] = {}  # the variables that are broadcast or trained
        self._received: Optional[handover.Received] = None  # until the first step
        self._stop_hooks: List[Tuple[Any, Any]] = []  # each with its coordinator
        self._obstacle: Optional[str] = None
        self._lock = threading.RLock()  # held during a step
        self._thread = self._own_thread = 0  # that trains, and that is in one of our own runs

        self._step: Optional[Effects] = None
        self._steps = self._own_steps = 0  # in all attempts, and in this one
        self._mark: Optional[_Mark] = None
        self._accumulating: List[replica_set.Replicas] = []
        self._is_in_step = False
        self._positions: List[Position] = []  # at this attempt's first two steps
        # Of the latest step. Reading the script's variables is slow, and so waits for a loss.
        self._frame: Any = None
        self._feeds: Any = None
        self._results: Any = ()
        self._read_ahead: Set[str] = set()  # the counters that the script has fetched
        self._read: Set[str] = set()
        self._batches: Counter[str] = collections.Counter()
        self._iterators: Dict[str, str] = {}  # by the op that reads it
        self._placed: Set[str] = set()  # the iterators whose start the script chooses
        self._final: Optional[Callable[[], Optional[handover.Snapshot]]] = None

    def run(self, session: Any, run: Run, targets: Any, fetches: Any, feeds: Any) -> Any:
        if threading.get_ident() == self._own_thread:
            return run()
        key = (*targets, *fetches)
        effects = self._effects.get(key)
        if effects is None:
            effects = self._effects[key] = Effects(session.graph, targets, fetches)
        if self._accumulating and self._ends_round(fetches):
            return _or_stop(run, True)  # it is no step, and the round's mark stands until it ends
        if self._owner and effects.written and effects.communicates and not effects.is_broadcast:
            with self._lock:  # as in _own_runs, which would add to the cost of each step
                self._own_thread = threading.get_ident()
                try:
                    self._frame, self._feeds = sys._getframe(1), feeds
                    self._before_step(session, effects, run)
                    result = self._results = self._take_step(run)
                finally:
                    self._own_thread = 0
        else:
            result = _or_stop(run, effects.communicates)
            if effects.is_broadcast and self._step is None:
                self._after_broadcast(session, effects)
            elif effects.written and self._owner:
                self.rule_out(f"the script writes to {min(effects.written)!r} between its steps")
        self._count(effects, bool(feeds))
        return result

    def _ends_round(self, fetches: Any) -> bool:
        return any(x.is_finished_by(fetches) for each in self._accumulating for x in each.rounds())

    def _position(self) -> Position:
        """A fetched value cannot count steps, unless it is an integer, as the global step is."""
        hooks, do_hooks_feed = estimator.hooks_around(self._frame)
        acting = [x for x in hooks if do_hooks_feed or _ACTIONS & python_state.names_used_by(x)]
        ignored = [x for x in hooks if not any(x is each for each in acting)]
        ignored += [x for x in self._results if np.asarray(x).dtype.kind not in "biu"]
        first = self._positions[0] if self._positions else None
        return position.at(self._frame, runs.fed_values(self._feeds), acting, ignored, first)

    @contextlib.contextmanager
    def _own_runs(self) -> Iterator[None]:
        with self._lock:
            before, self._own_thread = self._own_thread, threading.get_ident()
            try:
                yield
            finally:
                self._own_thread = before

    def rule_out(self, reason: Optional[str]) -> None:
        self._obstacle = self._obstacle or reason

    def _count(self, effects: Effects, is_fed: bool) -> None:
        if effects.reported and threading.get_ident() == self._thread:
            (self._read if self._step else self._read_ahead).update(effects.reported)
        for iterator, follows_variable in effects.rewound.items():
            for name in [name for name, each in self._iterators.items() if each == iterator]:
                del self._batches[name]
            if self._owner and (is_fed or follows_variable):
                self._placed.add(iterator)
        for op in effects.batch_reads:
            if op.name not in self._iterators:
                self._iterators[op.name] = op.inputs[0].op.name
            self._batches[op.name] += 1

    def _after_broadcast(self, session: Any, effects: Effects) -> None:
        self._shared.update(effects.written)
        if self._owner is None:
            self._owner, self._thread = f"its session {next(_numbers)}", threading.get_ident()
            self._received = handover.claim(self._owner)
            self._entry = position.at(sys._getframe(), is_deep=False)
            if self._received:
                handover.hold(functools.partial(self._offer, session))
                # A script may skip a training that its checkpoint shows as done.
                problem = position.difference(self._received.snapshot.contents.entry, self._entry)
                handover.settle(problem if self._received.rank == job.rank() else None)
        if self._received:
            self._load(session, self._received.snapshot.contents)

    def _load(self, session: Any, contents: _Contents) -> None:
        variables = session.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        by_name = {each.name: each for each in variables}
        try:
            pairs = [(by_name[name], value) for name, value in contents.mark.values.items()]
            with self._own_runs():
                variable_values.write(pairs, session)
        except (KeyError, ValueError, tf.errors.OpError) as error:
            handover.stop(refusal=f"the variables cannot be given their values: {error!r}")
        self._align_stop_hooks()

    def add_stop_hook(self, hook: Any, coordinator: Any) -> None:
        self._stop_hooks.append((hook, coordinator))
        self._align_stop_hooks()

    def _align_stop_hooks(self) -> None:
        """A hook counts ``num_steps`` from the session's start, and looks only after a step."""
        if self._received:
            contents = self._received.snapshot.contents
            for (hook, coordinator), last_step in zip(self._stop_hooks, contents.last_steps):
                estimator.set_last_step(hook, last_step)
                if contents.step >= last_step and coordinator:
                    coordinator.request_stop()

    def _before_step(self, session: Any, effects: Effects, run: Any) -> None:
        if len(self._positions) < 2:
            self._positions.append(self._position())
        if self._step is None:
            self._begin(session, effects, self._positions[0], run)
        elif effects is not self._step and effects.written.keys() != self._step.written.keys():
            self.rule_out("the script takes steps of more than one kind")
        if not (self._obstacle or (self._accumulating and self._is_in_update(session))):
            copied = self._shared if self._accumulating else effects.early
            values = _read(copied, session) if copied else {}
            self._mark = _Mark(self._steps, values, self._feeds, dict(self._batches))

    def _begin(self, session: Any, effects: Effects, here: Position, run: Any) -> None:
        graph, received = session.graph, self._received
        optimizers = replica_set.in_graph(graph)
        self._accumulating = [
            each for each in optimizers if whole_steps.takes_steps_alone(each.options)
        ]
        for each in optimizers:
            self.rule_out(whole_steps.obstacle(each.options))
        self.rule_out(_unshared_state(graph, effects.written, self._shared))
        self._step = effects
        self._shared.update(effects.written)
        if received is None:
            return handover.hold(functools.partial(self._offer, session))
        mark, _, wanted, step, _ = received.snapshot.contents
        is_its_own = received.rank == job.rank()  # a counter may depend on the rank
        problem = position.difference(wanted, here, step) if is_its_own else None
        handover.settle(self._obstacle or problem)
        self._received, self._steps = None, mark.steps
        for op in sorted(effects.batch_reads, key=lambda op: op.name):
            if op.inputs[0].op.name not in self._placed:
                count = mark.batches.get(op.name, 0) - self._batches[op.name]
                inputs.skip(functools.partial(_drop_batch, run, op), count)
            self._batches[op.name] = mark.batches.get(op.name, 0)

    def _is_in_update(self, session: Any) -> bool:
        """If so, the update or the round is taken again from its first step."""
        return any(whole_steps.is_under_way(each, session) for each in self._accumulating)

    def _take_step(self, run: Callable[[], Any]) -> Any:
        self._is_in_step = True
        try:
            result = run()
        except tf.errors.OutOfRangeError:
            raise
        except tf.errors.OpError as error:
            if "Horovod has been shut down" not in error.message:
                self.rule_out(f"a step has failed with {type(error).__name__}")
            if handover.has_lost_peer():
                handover.stop(error.message)
            raise
        finally:
            self._is_in_step = False
        self._steps, self._own_steps = self._steps + 1, self._own_steps + 1
        if self._own_steps == 2:
            handover.note_progress()
        return result

    def close(self, session: Any) -> None:
        """Rank 0 may yet be lost in its last save, so the state outlives the session."""
        if self._step is None or self._final:
            return
        if sys.exc_info()[0] and handover.has_lost_peer():
            handover.stop(str(sys.exc_info()[1]))
        snapshot = None
        try:
            snapshot = self._offer(session)
        except (Obstacle, tf.errors.OpError) as error:
            self.rule_out(str(error))
        self._final, self._frame, self._feeds, self._results = lambda: snapshot, None, None, ()

    def _offer(self, session: Any) -> Optional[handover.Snapshot]:
        with self._own_runs():
            if self._received:
                return None
            if self._obstacle:
                raise Obstacle(self._obstacle)
            return self._final() if self._final else self._snapshot(session)

    def _snapshot(self, session: Any) -> Optional[handover.Snapshot]:
        mark, counter = self._mark, self._global_step(session.graph)
        if mark is None:
            return None
        is_read = bool(self._stop_hooks) or counter in self._read_ahead
        if self._is_in_step or self._is_in_update(session):
            is_read |= counter in self._read
        elif self._own_steps < 2:  # nothing shows yet which of the script's variables count
            return None
        else:
            mark = _Mark(self._steps, {}, {}, self._batches)
        if not mark.steps:
            return None
        wanted = self._expectation(mark)
        if not is_read:
            raise Obstacle("the script's loop does not read the global step")
        rest = {name: each for name, each in self._shared.items() if name not in mark.values}
        values = {**_read(rest, session), **mark.values}
        step, mark = int(values[counter]), mark._replace(values=values, feeds=None)
        last_steps = [estimator.last_step_of(hook) for hook, _ in self._stop_hooks]
        contents = _Contents(
            mark, position.expected(self._entry, self._entry), wanted, step, last_steps
        )
        return handover.Snapshot(str(self._owner), mark.steps, f"step {step}", contents)

    def _expectation(self, mark: _Mark) -> Expectation:
        """For the step that follows the mark."""
        first, distance = self._positions[0], mark.steps - self._steps
        if -distance == self._own_steps:
            return position.expected(first, first)
        lost = self._position()._replace(numbers=position.numbers_in(runs.fed_values(mark.feeds)))
        if self._is_in_step and not distance:
            return position.expected(first, lost)
        # Between two steps, a counter may or may not have counted the last one.
        distances = [distance] if self._is_in_step else [distance, distance + 1]
        return position.expected_nearby(first, self._positions[1], lost, distances)

    def _global_step(self, graph: Any) -> str:
        """TensorFlow's, or else an integer that the step writes to."""
        written = self._step.written if self._step else {}
        usual = v1.train.get_global_step(graph)
        counters = [name for name, each in written.items() if is_counter(each)]
        if not counters:
            raise Obstacle("the script has no global step")
        read = self._read_ahead | self._read
        return min(counters, key=lambda x: (usual is None or x != usual.name, x not in read))


def _unshared_state(graph: Any, written: Dict[str, Any], broadcast: Any) -> Optional[str]:
    """What a lost rank would take with it, or what no variable holds."""
    local = replica_set.local_state(graph, list(written.values()))
    for name, variable in written.items():
        is_weight = variable.trainable and not variable.dtype.base_dtype.is_integer
        if id(variable) in local or (is_weight and name not in broadcast):
            return f"each rank has its own {name!r}"
    others = graph.get_collection(v1.GraphKeys.SAVEABLE_OBJECTS)
    return f"{others[0].name!r} is not a variable" if others else None


def _read(variables: Dict[str, Any], session: Any) -> Dict[str, np.ndarray]:
    """A fetched array may share a variable's memory, so it is copied."""
    values = variable_values.read(list(variables.values()), session) if variables else []
    return {name: value.copy() for name, value in zip(variables, values)}


def _drop_batch(run: Any, op: Any) -> None:
    with contextlib.suppress(tf.errors.OutOfRangeError):  # a rank may have had fewer, and joined
        run([op])


def _or_stop(run: Callable[[], Any], communicates: bool) -> Any:
    try:
        return run()
    except tf.errors.OpError as error:
        if communicates and handover.has_lost_peer():
            handover.stop(error.message)
        raise


def _watch_of(session: Any) -> _Watch:
    attached = runs.attachments(session)
    if _Watch not in attached:
        attached.setdefault(_Watch, _Watch())
    return attached[_Watch]


def _train_unless_done(train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """In Horovod's recipe only the root has checkpoints, so it alone would find ``max_steps``."""
    from hvd_tf._tensorflow.session.monitored import BroadcastGlobalVariablesHook

    given = inspect.signature(train).bind(trainer, *args, **kwargs).arguments
    hooks = given.get("hooks") if isinstance(given.get("hooks"), (list, tuple)) else None
    roots = [x.root_rank for x in hooks or () if isinstance(x, BroadcastGlobalVariablesHook)]
    if roots and (given.get("max_steps") or 0) > 0 and given.get("steps") is None:
        step = estimator.saved_step(trainer) if job.rank() == roots[0] else None
        if objects.broadcast_object(step, roots[0], name="<saved step>") >= given["max_steps"]:
            return trainer
    return train(trainer, *args, **kwargs)


def watch_sessions() -> None:
    """It must come before any other wrapper, whose collectives would seem part of the step."""
    runs.intercept_sessions(
        run=lambda session, *args: _watch_of(session).run(session, *args),
        on_close=lambda session: _watch_of(session).close(session),
        on_callable=lambda session: _watch_of(session).rule_out("the script uses make_callable"),
    )
    estimator.watch_stop_hooks(
        lambda hook, session, coordinator: _watch_of(session).add_stop_hook(hook, coordinator)
    )
    if estimator.is_installed():
        estimator.wrap_method("train", _train_unless_done)
