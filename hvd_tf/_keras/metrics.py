"""The results of Keras' metric objects over all ranks' examples.

Keras makes some variables at the first batch, so a rank with no examples may lack them. Hence a
rank that has them all computes each result, and sends it to the others.
"""

import inspect
import itertools
import weakref
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from hvd_tf._core import job, objects
from hvd_tf._keras.compat import metrics as compat
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import runs, tf
from hvd_tf._tensorflow.training import metric_state, variable_values
from hvd_tf._tensorflow.training.metrics import refusal, total

_NAME = "<Keras metrics>"
_SHAPES = ([None, None], [None], None)  # with which a script's own update_state is traced

State = List[List[np.ndarray]]  # by metric, then by variable

_known_sums: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Group(NamedTuple):
    """Metrics whose results one rank computes together."""

    metrics: List[Any]
    results: Callable[[], Any]  # gives tensors, in any structure
    state: Optional[State]  # None on a rank that has evaluated nothing


def variables_of(metric: Any) -> List[Any]:
    return list({id(x): x for x in map(tf_compat.backing, compat.weights_of(metric))}.values())


def read_state(metrics: Sequence[Any], session: Any) -> State:
    return [variable_values.read(variables_of(each), session) for each in metrics]


def combine(groups: Sequence[Group], session: Any, process_set: Any) -> List[Any]:
    """A collective. Each group's results, or None where no rank has a state. Changes no metric."""
    mine = [group.state for group in groups]
    everyones = objects.allgather_object(mine, name=_NAME, process_set=process_set)
    counts = dict(zip(process_set.ranks, map(len, everyones)))
    if len(set(counts.values())) > 1:
        raise ValueError(f"Every rank must pass the same metrics. By rank, there are {counts}.")
    results: Dict[int, Any] = {}
    failure = None
    for place, group in enumerate(groups):
        states = {r: x[place] for r, x in zip(process_set.ranks, everyones) if x[place] is not None}
        if states and job.rank() == max(states, key=lambda rank: sum(map(len, states[rank]))):
            try:
                results[place] = _results(group, states, session)
            except Exception as error:  # from the script's own `result` too. All ranks must raise
                failure = failure or error
    outcome = results, failure and (str(failure) or repr(failure))
    for theirs, problem in objects.allgather_object(outcome, name=_NAME, process_set=process_set):
        if problem:
            raise failure or ValueError(problem)
        results.update(theirs)
    return [results.get(place) for place in range(len(groups))]


def _results(group: Group, states: Dict[int, State], session: Any) -> Any:
    own = read_state(group.metrics, session)
    for rank, state in states.items():
        if len(state) != len(own):
            names = [metric.name for metric in group.metrics]
            raise ValueError(f"Rank {job.rank()} has the metrics {names}, but not so rank {rank}.")
    try:
        for place, metric in enumerate(group.metrics):
            _set_combined(metric, {rank: x[place] for rank, x in states.items()}, session)
        results = group.results()
        return tf.nest.map_structure(_number, results if session is None else session.run(results))
    finally:
        for metric, values in zip(group.metrics, own):
            _write(metric, values, session)


def _number(value: Any) -> Any:
    return np.array(value)[()]


def _write(metric: Any, values: Sequence[np.ndarray], session: Any) -> None:
    variable_values.write(list(zip(variables_of(metric), values)), session)


def _set_combined(metric: Any, states: Dict[int, List[np.ndarray]], session: Any) -> None:
    shapes = [value.shape for value in states[job.rank()]]
    built = []
    for rank, state in states.items():
        if [value.shape for value in state] == shapes:
            built.append(state)
        elif len(state) == len(shapes) or any(map(np.any, state)):
            raise refusal(metric.name, f"ranks {job.rank()} and {rank} have different variables")
    if session is None and _is_scripts_own(metric, "merge_state"):
        twins = [type(metric).from_config(metric.get_config()) for _ in built[1:]]
        for each, state in zip([metric, *twins], built):
            if len(variables_of(each)) != len(state):
                raise refusal(metric.name, "one made from its config lacks some variables")
            _write(each, state, None)
        metric.merge_state(twins)
        return
    _check_is_sum(metric)
    starts = variables_of(metric)
    if session is None:
        compat.reset(metric)
    else:
        starts = list(map(variable_values.initial_value, starts))
    totals = map(total, zip(*built), variable_values.read(starts, session))
    _write(metric, list(totals), session)


def _is_scripts_own(metric: Any, method: str) -> bool:
    owner = next((each for each in type(metric).__mro__ if method in vars(each)), None)
    return owner is not None and not compat.is_keras_own(owner)


def _check_is_sum(metric: Any) -> None:
    """Keras' own metrics are sums. For any other, the graph of ``update_state`` tells."""
    if metric in _known_sums or not _is_scripts_own(metric, "update_state"):
        return
    before = _python_state(metric)
    function = _traced(metric)  # TensorFlow 1.15 dismantles its graph when it is dropped
    graph = function.graph
    changed = [name for name, value in _python_state(metric).items() if before.get(name) != value]
    if changed:
        raise refusal(metric.name, f"its attribute {changed[0]!r} is state outside any variable")
    names = {id(x.handle): tf_compat.variable_path(x) for x in variables_of(metric)}
    held = {inner.op.name: id(x) for x, inner in graph.captures if id(x) in names}
    body = [op.node_def for op in graph.get_operations()]
    is_sum = metric_state.written(body, runs.function_definitions(graph), dict(held))
    if not is_sum:
        raise refusal(metric.name, "its update_state writes to none of its variables")
    for key, name in names.items():
        if not is_sum.get(key, True):
            reason = f"its variable {name!r} is not a sum over the batches"
            raise refusal(metric.name, f"{reason}, and it has no merge_state")
    _known_sums.add(metric)


def _python_state(metric: Any) -> Dict[str, Any]:
    """Its public numbers, and the lengths of its public containers."""
    return {
        name: repr(value) if isinstance(value, (int, float)) else len(value)
        for name, value in vars(metric).items()
        if not name.startswith("_") and isinstance(value, (int, float, list, dict, set))
    }


def _traced(metric: Any) -> Any:
    """What the metric has been called with is not recorded, so the usual arguments are tried."""
    parameters = list(inspect.signature(type(metric).update_state).parameters.values())[1:]
    needed = [x for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD and x.default is x.empty]
    failure = None
    for count, shape, dtype in itertools.product(
        [len(needed)] if needed else [2, 1], _SHAPES, [tf.float32, tf.int32, tf.int64]
    ):

        def update(*arguments: Any) -> None:
            metric.update_state(*arguments)

        specs = [tf.TensorSpec(shape, tf.float32 if i else dtype) for i in range(count)]
        try:
            return tf.function(update).get_concrete_function(*specs)
        except Exception as error:  # the script's code may raise anything
            failure = failure or error
    reason = "it has no merge_state, and its update_state cannot be traced to see if it only adds"
    raise refusal(metric.name, reason) from failure
