"""Registers process sets. Every rank of the job knows every set, and checks that all agree."""

import itertools
import json
import weakref
import zlib
from typing import Any, Dict, List, Optional, Tuple

from hvd_tf._core import job, objects, settings
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import membership, mpi
from hvd_tf._core.bootstrap.communicator import Communicator
from hvd_tf._core.process_sets import ProcessSet, global_process_set

_MOST_SETS = 1024

_ranks: Dict[int, List[int]] = {}  # by id
_objects: "weakref.WeakSet[ProcessSet]" = weakref.WeakSet()
_comms: Dict[int, Communicator] = {}  # of the sets that hold this rank
_job_comm: Any = None
_is_dynamic: Optional[bool] = None  # None until an init has registered its sets


def parse(process_sets: Any) -> Tuple[List[ProcessSet], bool]:
    """The sets that an argument of ``init`` lists, and whether more may be added later."""
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        return [], True
    sets = process_sets or []
    if not isinstance(sets, (list, tuple)) or not all(isinstance(s, ProcessSet) for s in sets):
        raise ValueError(f'process_sets must list ProcessSets, or be "dynamic", not {sets!r}.')
    return [s for s in sets if s is not global_process_set], settings.dynamic_process_sets()


def start(comm: Communicator, sets: List[ProcessSet], is_dynamic: bool) -> None:
    """If the sets are refused, which every rank does alike, only the global one exists."""
    global _job_comm, _is_dynamic
    _job_comm, _is_dynamic = comm, None
    _ranks[0] = global_process_set.ranks = list(range(comm.size))
    requested = [[s.mpi_comm is not None, _members(s)] for s in sets]
    by_rank = comm.gather([requested, is_dynamic, global_process_set.mpi_comm is not None])
    wanted = _agreed_sets(by_rank)
    for count, ranks in enumerate(wanted):
        _check_new(ranks, [_ranks[0], *wanted[:count]])
    for ranks in wanted:
        _create(ranks)
    _is_dynamic = any(dynamic for _, dynamic, _ in by_rank)
    adopt(sets, is_dynamic)


def _agreed_sets(by_rank: List[Any]) -> List[List[int]]:
    # Communicators may differ between ranks, as those from one Split do.
    _require_equal(
        "process_sets", [["a communicator" if c else r for c, r in w] for w, _, _ in by_rank]
    )
    found = []
    for position, (is_comm, _) in enumerate(by_rank[0][0]):
        if is_comm and not all(has_comm for _, _, has_comm in by_rank):
            raise NotImplementedError("A ProcessSet of a communicator needs init(comm=...) too.")
        for ranks in sorted({tuple(theirs[position][1]) for theirs, _, _ in by_rank}):
            if not is_comm or (ranks and len(ranks) < len(by_rank)) or min(ranks, default=0) < 0:
                found.append(list(ranks))
    return found


def adopt(sets: List[ProcessSet], is_dynamic: bool) -> None:
    """Gives the objects the ids of the registered sets with their ranks."""
    if is_dynamic and not _is_dynamic:
        raise ValueError('process_sets="dynamic" must be given to the first call of init.')
    for each in sets:
        each.ranks = _members(each)
        ids = [set_id for set_id, ranks in _ranks.items() if ranks == each.ranks]
        if each.ranks and not ids:
            raise ValueError(f"{each} was not given to the first init. Use add_process_set.")
        each.process_set_id = ids[0] if ids else None
        _objects.add(each)


def add_process_set(process_set: Any) -> ProcessSet:
    """Registers a process set, and returns it. Every rank of the job must call it.

    Args:
        process_set: A ``ProcessSet``, or a list of ranks.

    Raises:
        ValueError: ``init`` was not given ``process_sets="dynamic"``, the ranks are invalid or
            differ between callers, or such a set exists.
        NotImplementedError: The set was made from a communicator.

    Example:
        >>> hvd.init(process_sets="dynamic")
        >>> pair = hvd.add_process_set([0, 1])
    """
    _require_dynamic("add_process_set")
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("A ProcessSet of a communicator can only be given to init.")
    _agree("add_process_set", process_set.ranks)
    _check_new(process_set.ranks, list(_ranks.values()))
    process_set.process_set_id = _create(process_set.ranks)
    _objects.add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Removes a process set, and returns whether there was one. Every rank must call it.

    Args:
        process_set: A registered set. The global one stays.

    Raises:
        ValueError: ``init`` was not given ``process_sets="dynamic"``, or the ranks name different
            sets.

    Example:
        >>> hvd.remove_process_set(pair)
    """
    _require_dynamic("remove_process_set")
    set_id = process_set.process_set_id
    if not set_id:
        return False
    _agree("remove_process_set", set_id)
    library.check(library.engine().hvdtf_remove_set(set_id))
    if set_id in _comms:
        _comms.pop(set_id).free()
    _forget(set_id)
    return True


def ranks_of(set_id: int) -> List[int]:
    if set_id not in _ranks:
        raise ValueError(f"No process set has the id {set_id}.")
    return _ranks[set_id]


def has_refused_sets() -> bool:
    return _is_dynamic is None


def among_members(ranks: List[int]) -> ProcessSet:
    """The set of these ranks. Only its members call this, so its id is a hash of the ranks."""
    result = ProcessSet(ranks)
    if result.ranks == global_process_set.ranks:
        return global_process_set
    set_id = result.process_set_id = _MOST_SETS + 1 + zlib.crc32(repr(result.ranks).encode()) // 4
    if set_id not in _comms:
        _connect(result.ranks, set_id)
    return result


def forget_all() -> None:
    for set_id in list(_ranks):
        _forget(set_id)


def free_communicators() -> None:
    """The engine uses the communicators until it is closed, so call this afterwards."""
    while _comms:
        _comms.popitem()[1].free()


def _forget(set_id: int) -> None:
    del _ranks[set_id]
    for each in _objects:
        if each.process_set_id == set_id:
            each.process_set_id = None


def _members(process_set: ProcessSet) -> List[int]:
    comm = process_set.mpi_comm
    if comm is None:
        return process_set.ranks
    MPI = mpi.start()
    if comm == MPI.COMM_NULL:
        return []
    return sorted(
        MPI.Group.Translate_ranks(comm.group, list(range(comm.size)), _job_comm.comm.group)
    )


def _require_dynamic(function: str) -> None:
    job.current()
    if not _is_dynamic:
        raise ValueError(
            f'{function} needs init(process_sets="dynamic") or HOROVOD_DYNAMIC_PROCESS_SETS=1.'
        )


def _agree(function: str, value: Any) -> None:
    """Compares through the engine, which reports a missing rank. MPI would wait silently."""
    parts = objects.gather_bytes(json.dumps(value).encode(), function)
    _require_equal(function, [json.loads(bytes(part)) for part in parts])


def _require_equal(what: str, values: List[Any]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(f"{what}: rank 0 gave {values[0]} but rank {rank} gave {value}.")


def _check_new(ranks: List[int], existing: List[List[int]]) -> None:
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= job.size():
        raise ValueError(f"A process set takes distinct ranks from 0 to {job.size() - 1}: {ranks}.")
    if ranks in existing:
        raise ValueError(f"A process set with the ranks {ranks} exists already.")
    if len(existing) > _MOST_SETS:
        raise ValueError(f"The job already has {_MOST_SETS} process sets, which is the limit.")


def _create(ranks: List[int]) -> int:
    set_id = next(number for number in itertools.count(1) if number not in _ranks)
    _connect(ranks, set_id)
    _ranks[set_id] = list(ranks)
    return set_id


def _connect(ranks: List[int], set_id: int) -> None:
    add = library.engine().hvdtf_add_set
    if job.rank() in ranks:
        _comms[set_id] = _job_comm.among(ranks, set_id)
        with membership.as_member(_comms[set_id], set_id, ranks) as (_, description):
            library.check(add(description))
    else:
        library.check(add(membership.as_non_member(set_id, ranks)))
