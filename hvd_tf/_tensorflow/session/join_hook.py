"""The hook that joins when a rank's input ends."""

from typing import Any, Dict, NamedTuple, Tuple

from hvd_tf._core import job, objects
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import estimator, tf, v1
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training import replica_set, variable_values
from hvd_tf._tensorflow.training.equalizer import Equalizer
from hvd_tf._tensorflow.training.join import join

_NAME = "<global variables after join>"


class _Progress(NamedTuple):
    team: Tuple[Tuple[int, ...], ...]  # the members of its optimizers' process sets
    steps: Tuple[int, ...]


class JoinHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Lets the other ranks train on when this rank's session ends, as at the end of its input.

    When all have ended, the ranks that took fewer steps get every global variable of a rank that
    took the most, local ones excepted. The session's last checkpoint is saved after that.

    Raises:
        tf.errors.UnknownError: When the session ends: a rank has left the job.

    Example::

        with hvd.MonitoredTrainingSession(checkpoint_dir="out", hooks=[hvd.JoinHook()]) as session:
            while not session.should_stop():
                session.run(train_op)
    """

    def __init__(self) -> None:
        super().__init__()
        estimator.end_first(JoinHook)

    def begin(self) -> None:
        self._join = join()
        self._global_step = v1.train.get_global_step()

    def end(self, session: Any) -> None:
        if job.size() == 1:
            return
        mine = self._progress(session)  # before the join makes the optimizers' counts equal
        last_rank = session.run(self._join)
        if not mine.steps:  # nothing counts them, but the last rank has missed none
            mine = mine._replace(steps=(int(job.rank() == last_rank),))
        everyones = objects.allgather_object(mine, name=_NAME)
        # Ranks that train in different process sets have different models.
        for team in sorted({each.team for each in everyones}):
            steps = {rank: x.steps for rank, x in enumerate(everyones) if x.team == team}
            source = max(steps, key=steps.__getitem__)
            behind = [rank for rank in steps if steps[rank] < steps[source]]
            if behind:
                is_involved = job.rank() in (source, *behind)
                _copy(_shared_variables(session.graph) if is_involved else {}, source, session)

    def _progress(self, session: Any) -> _Progress:
        optimizers = [x for x in replica_set.in_graph(session.graph) if x.lists and x.is_in_use()]
        team = sorted({tuple(each.options.process_set.ranks) for each in optimizers})
        steps = []
        if optimizers:
            steps.append(sum(x.schedule[0] + x.unfinished_passes(session) for x in optimizers))
        if self._global_step is not None:
            steps.append(int(session.run(self._global_step)))
        return _Progress(tuple(team), tuple(steps))


def _shared_variables(graph: Any) -> Dict[str, Any]:
    variables = graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    local = replica_set.local_state(graph, variables)
    shared = [each for each in variables if id(each) not in local and not parts.of(each)]
    return {compat.variable_path(each): each for each in shared}


def _copy(variables: Dict[str, Any], source: int, session: Any) -> None:
    Equalizer(_NAME, 0, session).equalize(replica_set.paired(variables), source)
    # Strings, and variables whose shapes change, travel as objects.
    others = {
        name: each
        for name, each in variables.items()
        if isinstance(each, tf.Variable) and not replica_set.is_plain(each)
    }
    values = None
    if job.rank() == source:
        values = dict(zip(others, variable_values.read(list(others.values()), session)))
    sent = objects.broadcast_object(values, source, name=_NAME)
    variable_values.write([(others[x], sent[x]) for x in others if x in sent], session)
