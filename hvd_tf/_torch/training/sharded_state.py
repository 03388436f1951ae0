"""``optimizer.state`` under ``sharded=True``, which hands the script copies of its own."""

import collections
import contextlib
import copy
import os
import threading
import weakref
from typing import Any, Dict, Iterator, List, Mapping, MutableMapping, Optional, Set, Tuple

import torch

from hvd_tf._torch import compat
from hvd_tf._torch.training.share_store import ShareStore, State


class ShardedState(MutableMapping[Any, Any]):
    """Acts as the usual ``defaultdict``.

    After an update, a parameter's state is only in the store. Reading it makes a whole copy, which
    the script may edit: the next update takes this rank's share from that copy.
    """

    def __init__(self, states: Mapping[Any, State], store: ShareStore) -> None:
        self.store = store
        # Held during an update, the only time at which peers write to the store.
        self.lock = threading.RLock()
        self._states: Dict[Any, Optional[State]] = dict(states.items())  # None: in the store
        self._is_snapshot = False
        self._indexed: Set[Any] = set()  # the parameters whose copies the script has asked for
        self._old_copies: List[Tuple[Any, str, Any, int]] = []  # parameter, name, tensor, version
        _instances[id(self)] = self

    def is_stored(self, parameter: Any) -> bool:
        return self._states.get(parameter, {}) is None

    def fetch(self, parameter: Any) -> State:
        with self.lock:
            state = self._states.setdefault(parameter, {})
            if self._is_snapshot:
                return self.store.read(parameter) if state is None else copy.deepcopy(state)
            if state is None:
                state = self._states[parameter] = self.store.read(parameter)
            return state

    def mark_stored(self, parameter: Any) -> None:
        state, self._states[parameter] = self._states.get(parameter), None
        if parameter in self._indexed:
            self._indexed.remove(parameter)
            self._old_copies += [
                (parameter, name, weakref.ref(value), compat.version_of(value))
                for name, value in (state or {}).items()
                if isinstance(value, torch.Tensor)
            ]

    def lost_edit(self) -> Optional[Tuple[Any, str]]:
        """The parameter and the name of a copy that was changed after an update had replaced it."""
        self._old_copies = [each for each in self._old_copies if each[2]() is not None]
        for index, (parameter, name, reference, version) in enumerate(self._old_copies):
            tensor = reference()
            if tensor is not None and compat.version_of(tensor) != version:
                del self._old_copies[index]
                return parameter, name
        return None

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Inside, all that is read is of one update, and has no tie to the optimizer."""
        with self.lock:
            earlier, self._is_snapshot = self._is_snapshot, True
            try:
                yield
            finally:
                self._is_snapshot = earlier

    def __getitem__(self, parameter: Any) -> State:
        self._indexed.add(parameter)
        return self.fetch(parameter)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return default if parameter not in self._states else self[parameter]

    def pop(self, parameter: Any, *default: Any) -> Any:  # type: ignore[override]
        if parameter in self:
            self.fetch(parameter)
        return self._states.pop(parameter, *default)

    def setdefault(self, parameter: Any, default: Any = None) -> Any:
        self._states.setdefault(parameter, default)
        return self[parameter]

    def items(self) -> Any:
        with self.lock:
            return {parameter: self.fetch(parameter) for parameter in self._states}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def clear(self) -> None:
        self._states.clear()

    def __setitem__(self, parameter: Any, state: State) -> None:
        self._states[parameter] = state

    def __delitem__(self, parameter: Any) -> None:
        del self._states[parameter]

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._states

    def __iter__(self) -> Iterator[Any]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> Any:
        """A copy or a pickle is the usual ``defaultdict``."""
        with self.snapshot():
            return collections.defaultdict, (dict,), None, None, iter(self.items())


_instances: "weakref.WeakValueDictionary[int, ShardedState]" = weakref.WeakValueDictionary()
_for_child: List[Tuple[ShardedState, Dict[Any, State]]] = []


def _before_fork() -> None:
    """A child would see the later updates in shared memory. It cannot use a GPU's state at all."""
    for state in list(_instances.values()):
        state.lock.acquire()
        stored = [p for p in state if state.is_stored(p) and not state.store.is_on_gpu(p)]
        _for_child.append((state, {p: state.store.read(p) for p in stored}))


def _after_fork(is_child: bool) -> None:
    while _for_child:
        state, copies = _for_child.pop()
        state.update(copies if is_child else {})
        state.lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(False),
    after_in_child=lambda: _after_fork(True),
)
