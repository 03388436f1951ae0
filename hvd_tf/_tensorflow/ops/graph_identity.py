"""Numbers the v1 graphs that hold one key. ``shim/graph_identity.h`` says what for."""

import collections
import ctypes
import threading
from typing import List, NamedTuple, Optional

from hvd_tf._tensorflow.ops import build

# A program may make new keys for ever, so the least recently built are forgotten.
_MOST_KEYS = 1 << 17


class _ThreadedBuild(NamedTuple):
    """A graph that was built off the main thread."""

    number: int
    thread: threading.Thread
    running_then: List[threading.Thread]

    def races_with(self, other: threading.Thread) -> bool:
        return other is not self.thread and (self.thread.is_alive() or other in self.running_then)


class _Builds(NamedTuple):
    graphs: int = 0
    latest_threaded: Optional[_ThreadedBuild] = None


_lock = threading.Lock()
_builds: "collections.OrderedDict[int, _Builds]" = collections.OrderedDict()


def next_number(key: str, set_id: int) -> int:
    """1 for this process's first graph with the key, and so on. A graph holds a key only once."""
    thread, slot = threading.current_thread(), hash((key, set_id))
    with _lock:
        graphs, threaded = _builds.pop(slot, _Builds())
        number = graphs + 1
        if thread is not threading.main_thread():
            if threaded and threaded.races_with(thread):
                _mark_unordered(key, set_id, threaded.number)
                _mark_unordered(key, set_id, number)
            threaded = _ThreadedBuild(number, thread, threading.enumerate())
        _builds[slot] = _Builds(number, threaded)
        if len(_builds) > _MOST_KEYS:
            _builds.popitem(last=False)
    return number


def _mark_unordered(key: str, set_id: int, number: int) -> None:
    text = key.encode()
    ctypes.CDLL(build.shim_path()).hvdtf_shim_mark_unordered(text, len(text), set_id, number)
