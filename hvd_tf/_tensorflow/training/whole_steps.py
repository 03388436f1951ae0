"""Lets a step that loses a peer leave the weights as they were, so that they can be handed over."""

import contextlib
from typing import Any, List, Optional, Sequence

from hvd_tf._core.restarts import handover
from hvd_tf._core.training import combinations
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.reduced_gradients import values_of
from hvd_tf._tensorflow.training.sums import with_values

# With only these, every collective of an optimizer comes before its update.
_REDUCING_FIRST = {
    *(combinations.SUM, combinations.OTHER_OP, combinations.COMPRESSION, combinations.PREDIVIDE),
    *(combinations.GROUPS, combinations.SPARSE_AS_DENSE, combinations.LOW_RANK),
}
# With these too, one rank holds what a checkpoint would, at the end of an update or a round.
_REPLICATED = {
    *_REDUCING_FIRST,
    *(combinations.ADASUM, combinations.SHARDED, combinations.LOCAL_STEPS),
    *(combinations.ACCUMULATION, combinations.AVERAGED_PASSES),
}


def reduces_first(options: ReductionOptions) -> bool:
    return options.features <= _REDUCING_FIRST


def takes_steps_alone(options: ReductionOptions) -> bool:
    return options.passes > 1 or options.sync_every > 1


def is_under_way(replicas: Any, session: Any) -> bool:
    """Whether each rank holds passes or updates of its own, which a lost rank takes with it."""
    if replicas.options.passes > 1 and replicas.unfinished_passes(session):
        return True
    return any(each.progress(session).updates for each in replicas.rounds())


def obstacle(options: ReductionOptions) -> Optional[str]:
    usages = sorted(feature.usage for feature in options.features - _REPLICATED)
    return f"the ranks' states differ under the optimizer's {usages[0]}" if usages else None


def after_all(grads: Sequence[Any], options: ReductionOptions) -> Any:
    """Holds back the ops that are built in this block until every gradient has been reduced.

    An eager update follows its collectives anyway, and XLA keeps no such order.
    """
    is_needed = handover.is_on() and reduces_first(options) and not tf.executing_eagerly()
    if not is_needed or compat.is_compiled_by_xla(v1.get_default_graph()):
        return contextlib.nullcontext()
    present = [tf.identity(values_of(grad)) for grad in grads if grad is not None]
    return tf.control_dependencies([tf.group(present)])


def passed_on(grads: Sequence[Any]) -> List[Any]:
    """For the block of ``after_all``, if the update is built outside it."""
    return [x if x is None or not handover.is_on() else with_values(x, tf.identity) for x in grads]
