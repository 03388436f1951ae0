"""Training on while some ranks have run out of data, and bringing those up to date afterwards."""

import collections
import ctypes
import gc
import math
import warnings
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from hvd_tf._core import job, objects
from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._core.process_sets import id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import runs, tf
from hvd_tf._tensorflow.ops import join as join_op
from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.ops.countdown import Countdown
from hvd_tf._tensorflow.training import imported_graphs, replica_set, rounds, variable_marks
from hvd_tf._tensorflow.training.equalizer import Equalizer
from hvd_tf._tensorflow.training.replica_set import Replicas

_OF_EAGER_PROGRAM: Dict[Any, Any] = {}  # as a v1 graph's attachments


@compat.entry_point
def join() -> Any:
    """Says that this rank has no more data, and waits until all ranks have said so.

    Meanwhile the rank brings nothing to the others' allreduces and allgathers. When the call, or
    the run or function that holds it, returns, every rank has the weights and the optimizer state
    of the rank that trained longest, for each ``DistributedOptimizer``. With ``sync_every``, the
    ranks first combine the updates of their unfinished round.

    Returns:
        The last rank to join, as an int32 tensor.

    Raises:
        tf.errors.UnknownError: A rank has left the job.

    Example::

        for batch in my_batches:
            session.run(train_op, batch)
        session.run(hvd.join())
    """
    graph = keys.v1_graph()
    home = _OF_EAGER_PROGRAM if graph is None else runs.attachments(graph)

    def after_join(session: Any) -> None:
        home["join"].remaining.value = 1
        if job.size() > 1:
            _catch_up(graph, session)
            if session is not None:
                imported_graphs.catch_up(session)

    if "join" not in home:
        home["join"] = Countdown(after_join, lambda: ([math.inf],))  # after every check
    if tf.executing_eagerly():
        last_rank = join_op.build()
        after_join(None)
        return last_rank
    with tf.control_dependencies([home["join"].tick()]):
        return join_op.build()


class _Model(NamedTuple):
    """Pairs the ranks' optimizers, although one rank may have made more of them."""

    members: Tuple[int, ...]
    set_id: int
    prefix: str
    optimizer_class: str
    signature: Tuple[Any, ...]
    number: int  # among the otherwise equal ones


class _Progress(NamedTuple):
    schedule: Tuple[int, int]
    unfinished: int  # the passes since the last update
    rounds: Dict[str, rounds.Progress]  # of sync_every, by their names


def _kind(replicas: Replicas) -> Tuple[Any, ...]:
    process_set, name = replicas.options.process_set, type(replicas.optimizer).__name__
    return tuple(process_set.ranks), id_of(process_set), replicas.prefix, name


def _models(graph: Any) -> Dict[_Model, Replicas]:
    counts: collections.Counter[Any] = collections.Counter()
    found = {}
    for each in replica_set.in_graph(graph):
        if each.lists and each.is_in_use():
            fields: Any = (*_kind(each), each.signature())
            counts[fields] += 1
            found[_Model._make([*fields, counts[fields]])] = each
    return found


def _survey(graph: Any, session: Any) -> List[Dict[_Model, _Progress]]:
    mine = {
        model: _Progress(
            each.schedule,
            each.unfinished_passes(session),
            {x.name: x.progress(session) for x in each.rounds()},
        )
        for model, each in _models(graph).items()
    }
    return objects.allgather_object(mine, name="<optimizers after join>")


def _catch_up(graph: Any, session: Any) -> None:
    everyones = _survey(graph, session)
    if any(x not in everyones[rank] for each in everyones for x in each for rank in x.members):
        gc.collect()  # an optimizer that the script has dropped may linger on only some ranks
        everyones = _survey(graph, session)
    mine = _models(graph)
    if any(x.updates for each in everyones for own in each.values() for x in own.rounds.values()):
        _finish_rounds(mine, everyones, session)
        everyones = _survey(graph, session)
    for model in sorted({x for each in everyones for x in each if job.rank() in x.members}):
        holders = {x: everyones[x][model] for x in model.members if model in everyones[x]}
        ages = dict.fromkeys(model.members, (0, 0, 0))
        for rank, (schedule, unfinished, by_name) in holders.items():
            ages[rank] = sum(x.rounds for x in by_name.values()), schedule[0], unfinished
        if len(set(ages.values())) > 1:
            root = max(ages, key=ages.__getitem__)
            _copy(model, mine.get(model), root, holders[root], session)
    for each in [x for replicas in mine.values() for x in replicas.rounds()]:
        each.restart(session)


def _finish_rounds(
    mine: Dict[_Model, Replicas], everyones: List[Dict[_Model, _Progress]], session: Any
) -> None:
    """A rank that has missed a round has stale weights, so it only waits in another join."""
    by_key: Dict[Tuple[_Model, str], Dict[int, rounds.Progress]] = collections.defaultdict(dict)
    for rank, models in enumerate(everyones):
        for model, progress in models.items():
            for name, each in progress.rounds.items():
                by_key[model, name][rank] = each
    for (model, name), by_rank in sorted(by_key.items()):
        latest = max(by_rank.values()).rounds
        ranks = [rank for rank, each in by_rank.items() if each.updates and each.rounds == latest]
        if job.rank() in ranks:
            next(each for each in mine[model].rounds() if each.name == name).finish(session)
        if ranks:
            wait_for_all()


def wait_for_all() -> None:
    """Joins, so that a rank which is still in a collective does not stall."""
    calls.Call(library.JOIN, "<join>", call_site.here(), answer=(ctypes.c_int32 * 1)()).wait()


def _copy(
    model: _Model, replicas: Optional[Replicas], root: int, progress: _Progress, session: Any
) -> None:
    equalizer = Equalizer(f"{model.prefix}<state after join>", model.set_id, session)
    if session is None:
        replicas = _with_roots_variables(model, replicas, root, equalizer)

    named = replicas.named() if replicas else {}
    variables = dict(named)
    if replicas:
        variables.update({**replicas.slots(named), **replicas.other_state(), **replicas.buffers()})
        variables.update({f"passes {i}": x for i, x in enumerate(replicas.pass_counters())})
    equalizer.equalize(replica_set.paired(variables), root)

    names = equalizer.gather(list(named) if replicas else None)
    if replicas and None in names.values():
        replicas.restart()  # as the optimizer of the rank that took no step
    elif replicas:
        replicas.schedule = progress.schedule
    missed = [name for name in names[root] if name not in named]
    if missed:
        warnings.warn(
            f"After join, rank {job.rank()} lacks the new values of {len(missed)} variables, such "
            f"as {missed[0]!r}, since its optimizer has never been given them. Broadcast the "
            "variables before training, or after join from the rank that it returns.",
            stacklevel=2,
        )


def _with_roots_variables(
    model: _Model, replicas: Optional[Replicas], root: int, equalizer: Equalizer
) -> Optional[Replicas]:
    """An eager optimizer meets its variables in a step. Without one, a broadcast pairs them."""
    newest_first = [
        each
        for each in replica_set.in_graph(None)[::-1]
        if each.is_in_use() and _kind(each) == model[:4]
    ]
    facts = None
    if replicas and job.rank() == root:
        places = [list(map(variable_marks.broadcast_of, each)) for each in replicas.lists]
        facts = newest_first.index(replicas), places
    age, places = equalizer.gather(facts)[root]
    if replicas is None and age < len(newest_first) and not newest_first[age].lists:
        replicas = newest_first[age]
    for each in places:
        variables = list(map(variable_marks.variable_at, each))
        if replicas and not any(x is None for x in variables) and replicas.add(variables):
            replicas.build(variables)
    return replicas if replicas and replicas.lists else None
