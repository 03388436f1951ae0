"""The loop that carries training across resets."""

import ctypes
import functools
import warnings
from typing import Any, Callable

from hvd_tf._core import job
from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._core.bootstrap import progress, startup
from hvd_tf._core.elastic import skipped_broadcasts
from hvd_tf._core.errors import HorovodInternalError, HostsUpdatedInterrupt


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates ``func(state, ...)``, so that it starts again whenever workers come or go.

    Each start follows a ``state.sync()``. After a failure, the state first goes back to its last
    commit. Under a launcher that is not elastic, the function runs once.

    Args:
        func: Trains from wherever its first argument, a ``State``, says that training stands.

    Example:
        >>> @hvd.elastic.run
        ... def train(state):
        ...     for state.step in range(state.step, steps):
        ...         state.commit()
        ...         take_step(state.step)
    """

    @functools.wraps(func)
    def wrapper(state: Any, *args: Any, **kwargs: Any) -> Any:
        if not job.current().is_elastic:
            state.sync()
            return func(state, *args, **kwargs)
        progress.note_end_of_set_up()
        is_reset = False
        while True:
            try:
                if is_reset and progress.stage() == "train":
                    state.on_reset()
                _sync(state)
                return func(state, *args, **kwargs)
            except Exception as error:
                is_update = isinstance(error, HostsUpdatedInterrupt)
                if not (is_update or _is_lost_peer(error)):
                    raise
                if not is_update:
                    progress.note_error(error)
            # This comes first, so that no collective still writes to what is being restored.
            startup.restart()
            if not is_update:
                state.restore()
            is_reset = True

    return wrapper


def _sync(state: Any) -> None:
    # Scripts take a step before they make their state, so that the optimizer has its slots. A new
    # worker takes that step while the others wait here, and a join lets it finish without them.
    last = (ctypes.c_int32 * 1)()
    calls.Call(library.JOIN, "", call_site.here(), answer=last).wait()
    if not progress.syncs() and library.engine().hvdtf_query(b"has_had_absences", 0):
        warnings.warn(
            "This worker ran collectives before hvd.elastic.run, and the workers that were already "
            "training brought nothing to them. Keep any result that matters in the state.",
            RuntimeWarning,
            stacklevel=3,
        )
    if progress.stage() != "set up":
        state.sync()
        skipped_broadcasts.require_none_left()
        progress.note_sync(state)
    if progress.stage() != "train":
        raise HostsUpdatedInterrupt


def _is_lost_peer(error: Exception) -> bool:
    """Frameworks wrap the engine's error in classes of their own, or report another op's."""
    return (
        isinstance(error, HorovodInternalError)
        or "Horovod has been shut down" in str(error)
        or library.engine().hvdtf_query(b"has_failed", 0) == 1
    )
