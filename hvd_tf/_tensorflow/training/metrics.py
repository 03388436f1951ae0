"""The metrics of all ranks' examples together, for the ``(value, update)`` pairs of a v1 graph."""

from typing import Any, Dict, Iterable, List, Sequence, Set

import numpy as np

from hvd_tf._core import objects
from hvd_tf._tensorflow.compat import runs, v1
from hvd_tf._tensorflow.training import metric_state, variable_values

_VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# The ops with no inputs that are the same on all ranks, whatever their examples.
_CONSTANT_OPS = ("Const", "Placeholder", "HashTable", "HashTableV2")


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"The ranks' states of the metric {name!r} cannot be combined: {reason}. Keep its state "
        "in variables that each batch only adds to, or evaluate the whole set on one rank."
    )


def total(states: Sequence[np.ndarray], start: np.ndarray) -> np.ndarray:
    """The state of one process that began at ``start``, as every rank did, and saw all batches."""
    wide = np.result_type(start.dtype, np.float64) if start.dtype.kind in "fc" else start.dtype
    gains = [each.astype(wide) - start.astype(wide) for each in states]
    return np.asarray(sum(gains, start.astype(wide))).astype(start.dtype)


class GraphMetrics:
    """The variables that the updates add to and the values read. Making it adds no ops."""

    def __init__(self, values: Dict[str, Any], updates: Any, graph: Any) -> None:
        keys = v1.GraphKeys
        local = [*graph.get_collection(keys.LOCAL_VARIABLES)]
        local += graph.get_collection(keys.METRIC_VARIABLES)
        known = {x.op.name: x for x in [*local, *graph.get_collection(keys.GLOBAL_VARIABLES)]}
        sources = {name: _ancestors(runs.fetched_ops(graph, x)) for name, x in values.items()}
        read = {
            name: {op.name for op in ops if op.type in _VARIABLE_OPS}
            for name, ops in sources.items()
        }
        watched = {*(x.op.name for x in local), *(x for names in read.values() for x in names)}
        body = [op.node_def for op in _ancestors(runs.fetched_ops(graph, updates), True)]
        functions = runs.function_definitions(graph)
        is_sum = metric_state.written(body, functions, {name: name for name in watched})

        order = [op.name for op in graph.get_operations() if op.name in is_sum]
        self.variables: Dict[str, Any] = {}  # by labels that don't depend on TensorFlow's names
        taken: Set[str] = set()
        for name in sorted(values):
            _refuse_other_state(name, sources[name])
            for place, variable in enumerate(x for x in order if x in read[name] - taken):
                if not is_sum[variable]:
                    raise refusal(name, f"its variable {variable!r} is not a sum over the batches")
                if variable not in known:
                    raise refusal(name, f"{variable!r} is not among the graph's local variables")
                self.variables[f"variable {place} of {name!r}"] = known[variable]
            taken |= read[name]

    def combine(self, session: Any, process_set: Any) -> List[Any]:
        """A collective, which sets the state of all ranks. Returns the pairs that set it back."""
        variables = list(self.variables.values())
        own = variable_values.read(variables, session)
        starts = variable_values.read(list(map(variable_values.initial_value, variables)), session)
        mine = dict(zip(self.variables, own))
        everyones = objects.allgather_object(mine, name="<metrics>", process_set=process_set)
        shapes = [{(label, x.shape) for label, x in each.items()} for each in everyones]
        for rank, theirs in zip(process_set.ranks, shapes):
            if theirs != shapes[0]:
                label, shape = min(theirs ^ shapes[0])
                raise ValueError(
                    f"Only one of the ranks {process_set.ranks[0]} and {rank} has {label}, with "
                    f"shape {list(shape)}. Every rank must have the same metrics."
                )
        totals = [total([each[x] for each in everyones], start) for x, start in zip(mine, starts)]
        variable_values.write(list(zip(variables, totals)), session)
        return list(zip(variables, own))


def _ancestors(ops: Iterable[Any], follows_control: bool = False) -> Set[Any]:
    seen = set(ops)
    stack = list(seen)
    while stack:
        op = stack.pop()
        earlier = {x.op for x in op.inputs}.union(op.control_inputs if follows_control else [])
        stack += earlier - seen
        seen |= earlier
    return seen


def _refuse_other_state(name: str, sources: Set[Any]) -> None:
    for op in sorted(sources, key=lambda op: op.name):
        if op.type in _PYTHON_OPS:
            if not any(each.type in _VARIABLE_OPS for each in _ancestors([op])):
                raise refusal(name, f"its value comes from the Python code in {op.name!r}")
        elif not op.inputs and op.type not in (*_VARIABLE_OPS, *_CONSTANT_OPS):
            raise refusal(name, f"its value comes from {op.name!r}, a {op.type}")
