"""Waiting for the other ranks."""

from typing import Any

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import keys, raw


@compat.entry_point
def barrier(process_set: Any = global_process_set) -> Any:
    """Waits for every member: at once when eager, and otherwise when the returned op runs.

    Args:
        process_set: The ranks that take part.

    Raises:
        ValueError: ``process_set`` is not registered.
        tf.errors.UnknownError: A member has left the job.

    Example::

        session.run(hvd.barrier())
    """
    with raw.after_earlier_collectives():
        return raw.run("barrier", keys.base("barrier", None, [], False), id_of(process_set))


tf.no_gradient("HvdTfBarrier")
