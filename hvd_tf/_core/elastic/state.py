"""What training must keep across a reset."""

import copy
from typing import Any, Callable, Dict, Iterable, List, Optional

from hvd_tf._core import job, objects, reductions
from hvd_tf._core.binding import call_site
from hvd_tf._core.bootstrap import driver_link, progress
from hvd_tf._core.errors import HostsUpdatedInterrupt


class State:
    """The base of all states. A subclass defines ``save``, ``restore`` and ``sync``.

    Args:
        bcast_object: Gives every rank rank 0's object; by default ``broadcast_object``.
        get_rank: By default ``rank``.

    Example:
        >>> state.register_reset_callbacks([rescale_learning_rate])
        >>> state.commit()
    """

    def __init__(
        self,
        bcast_object: Optional[Callable[..., Any]] = None,
        get_rank: Optional[Callable[[], int]] = None,
    ) -> None:
        self._bcast_object = bcast_object or objects.broadcast_object
        self._rank = get_rank or job.rank
        self._reset_callbacks: List[Callable[[], Any]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Adds functions that survivors call after each reset, with the new rank and size."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        """Calls ``reset``, and then the callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves, then calls ``check_host_updates``. Every rank calls it at the same step."""
        self.save()
        self.check_host_updates()
        progress.note_commit(self)

    def check_host_updates(self) -> None:
        """A collective, at which workers join the job or leave it.

        Raises:
            HostsUpdatedInterrupt: On every rank, if the job has workers to add or to remove.
        """
        if not (job.is_initialized() and job.current().is_elastic):
            return
        # Every rank takes part, so that a commit that returns on one rank has been saved on all.
        has_update = driver_link.connect().has_update
        if objects.reduce_scalar(has_update, reductions.Max, "commit", call_site.here()):
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        """Keeps a copy of the state in this process."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank rank 0's state."""
        raise NotImplementedError

    def reset(self) -> None:
        """For subclasses. It runs after each reset."""


class ObjectState(State):
    """Tracks each keyword as an attribute. The values must be picklable.

    Args:
        bcast_object, get_rank: As for ``State``.
        kwargs: The attributes and their first values.

    Example:
        >>> state = ObjectState(epoch=0, losses=[])
    """

    def __init__(
        self,
        bcast_object: Optional[Callable[..., Any]] = None,
        get_rank: Optional[Callable[[], int]] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_attributes: Dict[str, Any] = copy.deepcopy(kwargs)
        vars(self).update(kwargs)

    def _attributes(self) -> Dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_attributes}

    def save(self) -> None:
        self._saved_attributes = copy.deepcopy(self._attributes())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_attributes))

    def sync(self) -> None:
        vars(self).update(self._bcast_object(self._attributes()))
        self.save()
