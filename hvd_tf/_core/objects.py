"""Python objects between ranks. No framework op is involved, so any graph may be finalized."""

import pickle
from typing import Any, Callable, List, Optional

import cloudpickle
import numpy as np

from hvd_tf._core import job
from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._core.process_sets import global_process_set, id_of


def gather_bytes(
    mine: bytes, name: str, set_id: int = 0, label: str = "", needs_everyone: bool = True
) -> List[memoryview]:
    """Every member's bytes, or else those of the ranks that have not joined.

    The members must agree on the label.
    """
    inputs: List[Any] = [np.array([len(mine)], np.int64), np.frombuffer(mine, np.uint8)]
    outputs = list(inputs)

    def allocate(index: int, rows: int, first_row: int) -> int:
        outputs[index] = np.empty(rows, inputs[index].dtype)
        return outputs[index].ctypes.data

    calls.Call(
        library.ALLGATHER,
        name,
        call_site.here(),
        [(calls.dtype_code(x.dtype.name), x.shape, x.nbytes, x.ctypes.data, None) for x in inputs],
        inputs,
        allocate,
        process_set=set_id,
        labels=(library.c_char_p * 1)(label.encode()),
        label_count=1,
        needs_everyone=needs_everyone,
        inline_progress=True,
    ).wait()
    sizes, everything = outputs
    return [everything.data[end - size : end] for size, end in zip(sizes, np.cumsum(sizes))]


def reduce_scalar(mine: Any, reduction: int, name: str, origin: str) -> Any:
    """An allreduce of one bool or NumPy number over all ranks. ``origin`` is the call site."""
    x = np.array(mine)
    buffer = calls.dtype_code(x.dtype.name), (), x.nbytes, x.ctypes.data, x.ctypes.data
    options: Any = dict(reduction=reduction, inline_progress=True)
    calls.Call(library.ALLREDUCE, name, origin, [buffer], x, **options).wait()
    return x.item()


def _gather_pickles(
    obj: Any, sends: bool, name: str, process_set: Any, label: str = ""
) -> List[memoryview]:
    """A rank that cannot pickle its object says so, or the others would wait for it."""
    failure = None
    try:
        mine = b"+" + cloudpickle.dumps(obj if sends else None)
    except Exception as error:
        failure, mine = error, b"-" + repr(error).encode()
    parts = gather_bytes(mine, name, id_of(process_set), label)
    for rank, part in zip(process_set.ranks, parts):
        if part[:1] == b"-":
            cause = bytes(part[1:]).decode()
            raise pickle.PicklingError(
                f"{name}: rank {rank} cannot pickle it: {cause}"
            ) from failure
    return [part[1:] for part in parts]


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> Any:
    """Returns the root's object: itself on the root, and a copy elsewhere.

    Args:
        obj: Anything that cloudpickle can pickle. It matters only on the root.
        root_rank: The rank in the job whose object all get.
        session: Ignored. No framework op is involved.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Raises:
        ValueError: The root is not in the set, or the set is not registered.
        pickle.PicklingError: The root cannot pickle its object. Every rank raises it.
        HorovodInternalError: The ranks name different roots, or one has left the job.

    Example:
        >>> epoch = hvd.broadcast_object(epoch, root_rank=0)
    """
    is_root = job.rank() == root_rank
    id_of(process_set)
    if root_rank not in process_set.ranks:
        raise ValueError(f"root_rank is {root_rank!r}, which is not in {process_set}.")
    parts = _gather_pickles(
        obj, is_root, name or "broadcast_object", process_set, f"root_rank {root_rank}"
    )
    return obj if is_root else pickle.loads(parts[process_set.ranks.index(root_rank)])


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> Callable[[Any], Any]:
    """Returns a function that passes its one argument to ``broadcast_object``, and raises its
    errors.

    Args:
        root_rank: The rank in the job whose object all get.
        session: Ignored. No framework op is involved.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Example:
        >>> share = hvd.broadcast_object_fn(name="epoch")
        >>> epoch = share(epoch)
    """
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: Optional[str] = None,
    process_set: Any = global_process_set,
) -> List[Any]:
    """Returns a copy of each member's object, in rank order.

    Args:
        obj: Anything that cloudpickle can pickle.
        session: Ignored. No framework op is involved.
        name: Pairs the call with those of the other ranks. Without it, calls pair up in order.
        process_set: The ranks that take part.

    Raises:
        ValueError: ``init`` has not been called, or the set is not registered.
        pickle.PicklingError: A rank cannot pickle its object. Every rank raises it.
        HorovodInternalError: A rank has left the job.

    Example:
        >>> total = sum(hvd.allgather_object(len(examples)))
    """
    job.current()
    return list(
        map(pickle.loads, _gather_pickles(obj, True, name or "allgather_object", process_set))
    )
