"""What the callbacks of a ``fit`` keep in Python, for a restart to hand over."""

import collections
import copy
import numbers
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np

from hvd_tf._core.restarts import python_state
from hvd_tf._core.restarts.handover import Obstacle

Attributes = Dict[Tuple[str, int], Dict[str, Any]]  # by a callback's class, and its place in that

# A callback whose code names none of these can only watch the training.
_ACTIONS = {"model", "optimizer", "stop_training", "set_weights", "lr", "learning_rate"}
_ACTIONS |= {"assign", "assign_add", "assign_sub", "set_value", "batch_set_value", "run"}
_OF_KERAS = {"params", "validation_data"}


class CallbackState:
    """``ignored`` are objects whose state is handed over in another way."""

    def __init__(self, callbacks: Sequence[Any], ignored: Sequence[Any]) -> None:
        self._callbacks: Dict[Tuple[str, int], Any] = {}
        self._ignored = ignored
        counts: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            counts[type(callback).__name__] += 1
            self._callbacks[type(callback).__name__, counts[type(callback).__name__]] = callback

    def begin(self) -> None:
        self._acting = {f"{x[0]} {x[1]}": x for x, each in self._callbacks.items() if _acts(each)}
        self._first, self._first_state = self.attributes(), self._state(None)

    def attributes(self) -> Attributes:
        """Quick enough for each step, since it copies no value."""
        return {key: vars(callback).copy() for key, callback in self._callbacks.items()}

    def changed(self, attributes: Attributes) -> Attributes:
        return changes(self._first, attributes)

    def contents(self, may_copy: bool = True) -> Attributes:
        """Copies of the lists and dicts that have changed in place, in callbacks that act.

        Raises ``Obstacle`` if anything else of theirs has changed that ``changed`` leaves out.
        """
        first, now = self._first_state.values, self._state(self._first_state)
        moved = [key for key, value in now.values.items() if first.get(key) != value]
        handed = self.changed(self.attributes())
        found: Attributes = collections.defaultdict(dict)
        for path in [*moved, *now.unreadable]:
            key, name = self._acting[path[0]], path[1]
            value = vars(self._callbacks[key]).get(name, self)
            is_container = isinstance(value, (list, dict))
            if name in found[key] or (name in handed.get(key, ()) and not is_container):
                continue
            if not (may_copy and is_container and _is_data(value)):
                raise Obstacle(f"a callback counts in Python: {python_state.describe(path)}")
            found[key][name] = copy.deepcopy(value)
        if not now.is_whole:
            raise Obstacle("the callbacks hold too many objects to compare them")
        return dict(found)

    def load(self, attributes: Attributes, contents: Attributes) -> None:
        for key, callback in self._callbacks.items():
            filled = contents.get(key, {})
            for name, value in {**attributes.get(key, {}), **copy.deepcopy(filled)}.items():
                own: Any = vars(callback).get(name)
                if name in filled and type(own) is type(value):  # the script may hold it too
                    own.clear()
                    own.update(value) if isinstance(own, dict) else own.extend(value)
                else:
                    vars(callback)[name] = value

    def _state(self, first: Optional[python_state.State]) -> python_state.State:
        roots: Dict[python_state.Key, Any] = {}
        for scope, key in self._acting.items():
            callback = self._callbacks[key]
            is_own = python_state.is_scripts(type(callback).__module__)
            for name, value in {**vars(callback), "__class__": type(callback)}.items():
                # Keras' own callbacks have only their numbers, and the functions given to them.
                if name not in _OF_KERAS and (is_own or (name != "__class__" and callable(value))):
                    roots[scope, name] = value
        ignored = [*self._ignored, *self._callbacks.values()]
        return python_state.collect(roots, ignored, (), first.values if first else ())


def changes(before: Attributes, after: Attributes) -> Attributes:
    """The numbers and arrays that callbacks have set meanwhile, such as EarlyStopping's best."""
    found: Attributes = collections.defaultdict(dict)
    for key, attributes in after.items():
        for name, value in attributes.items():
            # A dict may have changed in place since, as the totals of Keras' own callbacks do.
            if value is not before[key].get(name) and type(value) is not dict and _is_data(value):
                found[key][name] = value
    return dict(found)


def _acts(callback: Any) -> bool:
    """Any of Keras' own may, such as a schedule with the script's function."""
    inherited = {
        x.__name__ for x in type(callback).__mro__ if not python_state.is_scripts(x.__module__)
    }
    is_only_scripts = inherited <= {"Callback", "LambdaCallback"}
    return not is_only_scripts or bool(_ACTIONS & python_state.names_used_by(callback))


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict, collections.OrderedDict):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (numbers.Number, str, np.ndarray, np.generic))
