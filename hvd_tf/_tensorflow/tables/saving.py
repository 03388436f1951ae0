"""Lets any rank read whole tables, a chunk at a time, while the others wait for it.

The ranks meet in rounds. In each, a rank asks for one variable, or else says that it is done.
"""

import contextlib
import threading
from typing import Any, Callable, Iterator, List, NamedTuple, Optional

import numpy as np

from hvd_tf._core import job, objects
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import v1
from hvd_tf._tensorflow.tables import parts, restoring
from hvd_tf._tensorflow.tables.parts import Key, Part

Sink = Callable[[range, np.ndarray], None]
_NAME = "<hvd.saving_tables>"


class _Wish(NamedTuple):
    key: Optional[Key] = None
    failure: str = ""


class _State(threading.local):
    is_open = False
    session: Any = None


_state = _State()


@contextlib.contextmanager
def saving_tables(session: Any = None) -> Iterator[None]:
    """Every rank enters this block between two steps. Inside it, any rank may save whole tables.

    The other ranks send their rows when they reach its end, so it must hold no other collective.
    Our session helpers and Keras' ``ModelCheckpoint`` need no such block.

    Args:
        session: For a graph's tables; by default, the default session.

    Raises:
        RuntimeError: Another rank has failed inside the block.

    Example::

        with hvd.saving_tables(session):
            if hvd.rank() == 0:
                saver.save(session, "out/model", global_step)
    """
    if _state.is_open or job.size() == 1:
        yield
        return
    begin(session)
    try:
        yield
    except Exception as error:
        if _state.is_open:
            with contextlib.suppress(Exception):  # the first error says more
                _round(_Wish(failure=repr(error)), None)
        raise
    else:
        end()
    finally:
        _state.is_open, _state.session = False, None


def begin(session: Any) -> None:
    _state.is_open, _state.session = True, compat.raw_session(session or v1.get_default_session())


def end() -> None:
    while _round(_Wish(), None):
        pass
    _state.is_open, _state.session = False, None


def check_open(part: Part) -> None:
    if not _state.is_open:
        raise ValueError(
            f"Rank {part.rank} holds only a part of {part}, so it cannot save it alone. Save "
            "inside `with hvd.saving_tables():`, which every rank must enter."
        )


def read_whole(part: Part, sink: Sink) -> None:
    """Gives every chunk of the variable to the function."""
    check_open(part)
    errors: List[Exception] = []

    def guarded(rows: range, values: np.ndarray) -> None:
        try:
            if not errors:
                sink(rows, values)
        except Exception as error:  # the others would wait for ever with their chunks
            errors.append(error)

    _round(_Wish(part.key), guarded)
    if errors:
        raise errors[0]


def _round(wish: _Wish, sink: Any) -> bool:
    """Returns whether any rank has asked. After an error in it, all ranks have left the block."""
    _state.is_open = False
    wishes = objects.allgather_object(wish, name=_NAME)
    for rank, each in enumerate(wishes):
        if each.failure:
            raise RuntimeError(f"Rank {rank} has failed while it saved: {each.failure}")
    for rank, each in enumerate(wishes):
        if each.key:
            _pass(each.key, rank, sink)
    _state.is_open = True
    return any(each.key for each in wishes)


def _pass(key: Key, reader: int, sink: Sink) -> None:
    session = _state.session
    part = parts.in_graph(session and session.graph).get(key)
    labels = objects.allgather_object(part and part.blocks.label(), name=_NAME)
    if part is None or len(set(labels)) > 1:
        other = next((rank for rank, x in enumerate(labels) if x != labels[reader]), reader)
        raise ValueError(
            f"Rank {reader} saves {parts.describe(key)}, but rank {other} has "
            f"{labels[other] or 'no such variable'}. Build the same model and optimizer on every "
            "rank, and give hvd.saving_tables their session."
        )
    restoring.check([part], session)
    for owner in range(job.size()) if job.rank() == reader else [job.rank()]:
        for rows in part.blocks.chunks_of(owner):
            if job.rank() != reader:
                restoring.send(part.read(rows, session), part, reader)
            elif owner == reader:
                sink(rows, part.read(rows, session))
            else:
                sink(rows, restoring.receive(rows, part, owner))
