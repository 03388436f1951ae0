"""Forms the job through PyTorch's store, under torchrun and its kin."""

import math
import multiprocessing
import os
import time
from typing import Any, Dict

from hvd_tf._core import settings
from hvd_tf._core.bootstrap import (
    compat,
    driver_link,
    hub,
    launchers,
    mpi,
    stop_signals,
    subprocesses,
)
from hvd_tf._core.bootstrap.store import Store

VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")
_INVITATION_KEY = "hvd_tf/hub"
# Lets the launcher see first the rank that really failed, and tell the others to stop.
_GRACE_SECONDS = 1

_has_started = False


class _TorchStore(Store):
    """PyTorch's store only says where the hub is. The hub carries the rest."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._rank = rank
        seconds = store.timeout.total_seconds()
        server = hub.Hub(size) if rank == 0 else None
        if server:
            store.set(_INVITATION_KEY, server.invitation)
        innermost = getattr(store, "_underlying_non_prefix_store", store)
        addresses = [innermost.host] if hasattr(innermost, "host") else []
        self._link = hub.connect(
            rank, lambda: store.get(_INVITATION_KEY).decode(), addresses, seconds, self._end
        )
        if self._link.exchange({}, seconds=seconds) is None:
            missing = f" Missing: {server.missing_ranks()}." if server else ""
            raise RuntimeError(f"Not all {size} ranks joined the job in {seconds:g} s.{missing}")

    def exchange(self, entries: Dict[str, str]) -> Dict[str, str]:
        everyones = self._link.exchange(entries)
        if everyones is None:
            raise RuntimeError("A rank has died.")
        return everyones

    def leave(self) -> bool:
        return self._link.exchange({}, is_last=True) is not None

    def _end(self, lost_rank: int) -> None:
        """No launcher need do it, and this rank may be waiting where no error can reach it."""
        time.sleep(_GRACE_SECONDS)
        if stop_signals.received():  # this rank may be saving
            if math.isinf(settings.stop_seconds()):
                return
            time.sleep(settings.stop_seconds())
        message = f"hvd_tf: ending rank {self._rank}, because rank {lost_rank} has died.\n"
        os.write(2, message.encode())
        os._exit(1)


def has_started() -> bool:
    return _has_started


def needs_store(size: int) -> bool:
    """Whether a job of this size has yet to form, and no launcher of MPI's will form it."""
    if size <= 1 or mpi.has_started() or driver_link.exists():
        return False
    # In these two cases, MPI's variables describe an outer process.
    is_child = multiprocessing.current_process().name != "MainProcess"
    return is_child or launchers.is_torchrun_innermost() or not compat.has_mpi_launcher()


def start(store: Any, rank: int, size: int) -> None:
    """Starts MPI. ``store`` is one of ``torch.distributed``."""
    global _has_started
    mpi.require_startable_from_store()
    mpi.start_from_store(_TorchStore(store, rank, size), rank, size)
    _has_started = True


def start_if_stated() -> None:
    """Follows the variables of PyTorch's ``env://``, if they are all there."""
    size = launchers.stated("WORLD_SIZE")
    if not all(map(os.environ.get, VARIABLES)) or not needs_store(size):
        return
    subprocesses.require_free_place_in_store(os.environ)
    try:
        from torch.distributed import rendezvous
    except ImportError:  # the store is PyTorch's; mpi.start refuses this process
        return
    start(*next(rendezvous("env://")))
