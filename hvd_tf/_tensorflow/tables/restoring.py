"""Gives all ranks their rows of a checkpoint that only some have restored."""

from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Optional

import numpy as np

from hvd_tf._core import job, objects
from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._tensorflow.compat import slices, tf
from hvd_tf._tensorflow.ops.countdown import Countdown
from hvd_tf._tensorflow.tables import bundles
from hvd_tf._tensorflow.tables.parts import Key, Part, Source, describe

_NAME = "<restored parts of tables>"


class _Restored(NamedTuple):
    key: Key
    part: Optional[Part]
    source: Optional[Source]
    theirs: List[Any]  # each rank's source, whose ``read`` only says whether it can
    is_everywhere: bool  # whether all ranks have the variable

    def error(self, rank: int, advice: str) -> ValueError:
        others = [i for i, each in enumerate(self.theirs) if each and i != rank]
        return ValueError(
            f"Rank {others[0]} has restored {describe(self.key)} from "
            f"{self.theirs[others[0]].path!r}, but rank {rank} has not. {advice}"
        )


def send(values: np.ndarray, part: Part, peer: int) -> None:
    _message(library.SEND, np.ascontiguousarray(values, part.blocks.dtype.as_numpy_dtype), peer)


def receive(rows: range, part: Part, peer: int) -> np.ndarray:
    values = np.empty((len(rows), part.blocks.width), part.blocks.dtype.as_numpy_dtype)
    _message(library.RECV, values, peer)
    return values


def _message(kind: int, values: np.ndarray, peer: int) -> None:
    address = values.ctypes.data
    code, output = calls.dtype_code(values.dtype.name), address if kind == library.RECV else None
    buffers = [(code, values.shape, values.nbytes, address, output)]
    calls.Call(kind, "<rows of a table>", call_site.here(), buffers, values, root=peer).wait()


def load(part: Part, source: Source) -> None:
    """Restores an eager part."""
    assert source.read is not None
    chunks = part.blocks.chunks_of(part.rank)
    for rows, values in zip(chunks, source.read(chunks)):
        part.write(rows, values, None)
    part.source, part.is_newly_restored = source, True


def _source(part: Part, session: Any) -> Optional[Source]:
    """The checkpoint that the part has been restored from since ``_forget``."""
    if part.graph is None:
        return part.source
    if session.run(part.has_record):
        prefix, name = map(tf.compat.as_str, session.run(part.record))
    elif slices.is_remapped(part.variable):  # a rank can make only its own rows
        return Source("another vocabulary's rows", "remapped", None)
    else:
        prefix, name = slices.warm_start_of(part.variable)
    return bundles.source(prefix, name, part.blocks) if prefix else None


def _forget(part: Part, session: Any) -> None:
    part.source, part.is_newly_restored = None, False
    if part.graph is not None:
        session.run(part.record.initializer)


def _survey(
    chosen: Iterable[Part], session: Any, forgets: bool = True, name: str = _NAME
) -> Iterator[_Restored]:
    """A collective. Gives the variables that any rank has restored."""
    by_key = {part.key: part for part in chosen}
    sources: Dict[Key, Any] = {key: _source(part, session) for key, part in by_key.items()}
    for part in by_key.values() if forgets else []:
        _forget(part, session)
    return _compare(by_key, sources, name)


def _compare(by_key: Dict[Key, Part], sources: Dict[Key, Any], name: str) -> Iterator[_Restored]:
    mine = {key: each and each._replace(read=bool(each.read)) for key, each in sources.items()}
    everyones = objects.allgather_object(mine, name=name)
    for key in sorted({key for each in everyones for key, source in each.items() if source}):
        theirs = [each.get(key) for each in everyones]
        is_everywhere = all(key in each for each in everyones)
        yield _Restored(key, by_key.get(key), sources.get(key), theirs, is_everywhere)


def catch_up(chosen: Iterable[Part], session: Any, root: int) -> None:
    """A collective, for a broadcast."""
    for restored in _survey(chosen, session):
        wanted = restored.theirs[root]
        if not wanted:
            raise restored.error(root, "Restore on the root, or on every rank.")
        digests = [each and each.digest for each in restored.theirs]
        for rank in [rank for rank, each in enumerate(digests) if each != wanted.digest]:
            if not (wanted.read and restored.is_everywhere):
                raise restored.error(rank, "Build the same optimizer, and restore, on every rank.")
            _pass(restored.part, restored.source, root, rank, session)


def complete(tables: Iterable[Part], name: str) -> None:
    """A collective, for eager tables. With no root, any rank that has restored gives the rows."""
    by_key = {part.key: part for part in tables}
    news = {key: part.source if part.is_newly_restored else None for key, part in by_key.items()}
    for restored in _compare(by_key, news, name):
        theirs = restored.theirs
        giver = next(rank for rank, each in enumerate(theirs) if each)
        is_one_checkpoint = len({each.digest for each in theirs if each}) == 1
        for taker in [rank for rank, each in enumerate(theirs) if not each]:
            if not restored.is_everywhere:
                raise restored.error(taker, "Make the same tables on every rank, in one order.")
            if not is_one_checkpoint:
                advice = "Not all of the others have the same checkpoint, so broadcast from one."
                raise restored.error(taker, advice)
            if not theirs[giver].read:
                raise restored.error(taker, "Load this kind of file on every rank.")
            _pass(restored.part, restored.source, giver, taker, None)
        part = by_key[restored.key]
        part.is_newly_restored = False
        if is_one_checkpoint:  # or a later broadcast would undo the steps in between
            _forget(part, None)


def check(
    chosen: Iterable[Part], session: Any, has_trained: bool = True, name: str = _NAME
) -> None:
    """A collective, for parts in use. After training, it is too late for ``catch_up``."""
    for restored in _survey(chosen, session, has_trained, name):
        if None in restored.theirs:
            advice = "Broadcast the variables after restoring, or restore on every rank."
            raise restored.error(restored.theirs.index(None), advice)


def _pass(part: Any, source: Any, giver: int, taker: int, session: Any) -> None:
    chunks = part.blocks.chunks_of(taker)
    if job.rank() == giver:
        for values in source.read(chunks):
            send(values, part, taker)
    elif job.rank() == taker:
        for rows in chunks:
            part.write(rows, receive(rows, part, giver), session)


def after_broadcast(chosen: Iterable[Part], root: int) -> Any:
    """Catches up now if eager. Otherwise it returns an op, after whose run that happens."""
    chosen = list(chosen)
    if tf.executing_eagerly():
        return catch_up(chosen, None, root)

    def act(session: Any) -> None:
        countdown.remaining.value = 1
        catch_up(chosen, session, root)

    countdown = Countdown(act, lambda: ([-1], min(part.key for part in chosen)))
    chosen[0].attachments[countdown] = None  # which keeps it alive
    return countdown.tick()
