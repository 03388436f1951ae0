"""Refuses two threads whose gradients the ranks could not tell apart."""

import gc
import threading
import weakref
from typing import Any, FrozenSet, NamedTuple, Optional, Sequence

from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.training.exchange import GradientExchange


class _Claim(NamedTuple):
    thread: threading.Thread
    process_set: Any
    keys: FrozenSet[str]


_lock = threading.Lock()
_claims: "weakref.WeakKeyDictionary[GradientExchange, _Claim]" = weakref.WeakKeyDictionary()


def claim(exchange: GradientExchange, sources: Sequence[Any]) -> None:
    """Notes that this thread reduces these gradients. A v1 graph has a check of its own."""
    thread = threading.current_thread()
    if exchange in _claims and _claims[exchange].thread is thread:
        return
    if not exchange.has_peers() or keys.v1_graph() is not None:
        return
    names = frozenset(exchange.prefix() + key.base for key in keys.of_variables(sources))
    mine = _Claim(thread, exchange.options.process_set, names)
    with _lock:
        if _contested(exchange, mine):
            gc.collect()  # a model that the program has dropped holds no claim
            key = _contested(exchange, mine)
            if key:
                raise ValueError(
                    f"Two threads train models that both have a gradient named {key!r}, so the "
                    "ranks might mix them up. Give each DistributedOptimizer a name of its own."
                )
        _claims[exchange] = mine


def _contested(exchange: GradientExchange, mine: _Claim) -> Optional[str]:
    """The main thread is always alive, so that says nothing of whether it still trains."""
    shared = [
        key
        for owner, (thread, process_set, names) in _claims.items()
        if owner is not exchange and process_set is mine.process_set
        if thread not in (mine.thread, threading.main_thread()) and thread.is_alive()
        for key in names & mine.keys
    ]
    return min(shared, default=None)
