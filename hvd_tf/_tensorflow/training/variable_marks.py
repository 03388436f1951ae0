"""What exchanges and broadcasts have shown about a variable. It is kept on the variable."""

import collections
import weakref
from typing import Any, Dict, NamedTuple, Optional, Sequence

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys

_SHARED, _BROADCAST = "_hvd_tf_is_shared", "_hvd_tf_broadcast"


class Broadcast(NamedTuple):
    """A variable's place in its latest broadcast. After an eager one, all members have the same."""

    root_rank: int
    set_id: int
    number: int  # counts the set's eager broadcasts, and is 0 in a graph
    key: keys.VariableKey


_broadcast_counts: "collections.Counter[int]" = collections.Counter()
_by_broadcast: "weakref.WeakValueDictionary[Broadcast, Any]" = weakref.WeakValueDictionary()


def _marks(variable: Any) -> Dict[str, Any]:
    return vars(compat.backing(variable))


def note_sharing(source: Any, set_id: int, is_shared: bool) -> None:
    """Notes whether a process set reduces the variable's gradient. A local variable stays local."""
    if isinstance(compat.backing(source), tf.Variable):
        by_set = _marks(source).setdefault(_SHARED, {})
        by_set[set_id] = is_shared and by_set.get(set_id, True)


def sharing(variable: Any) -> Dict[int, bool]:
    """What ``note_sharing`` was told, by the id of the process set."""
    return _marks(variable).get(_SHARED, {})


def note_broadcast(
    variables: Sequence[Any], names: Sequence[keys.VariableKey], root_rank: int, set_id: int
) -> None:
    is_eager = tf.executing_eagerly()  # ranks need not trace or build a broadcast equally often
    _broadcast_counts[set_id] += is_eager
    for variable, key in zip(variables, names):
        earlier = broadcast_of(variable)
        if earlier:
            _by_broadcast.pop(earlier, None)
        place = Broadcast(root_rank, set_id, _broadcast_counts[set_id] * is_eager, key)
        _marks(variable)[_BROADCAST] = place
        if is_eager:
            _by_broadcast[place] = variable


def broadcast_of(variable: Any) -> Optional[Broadcast]:
    return _marks(variable).get(_BROADCAST)


def variable_at(place: Optional[Broadcast]) -> Any:
    """This rank's variable that an eager broadcast paired with another rank's, or None."""
    return place and _by_broadcast.get(place)
