"""Rank and size as int32 tensors, read when the op runs rather than when it is built."""

from typing import Any, Optional

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import raw


@compat.entry_point
def rank_op(name: Optional[str] = None) -> Any:
    """This rank, as an int32 read when the op runs.

    Args:
        name: The name of the op.

    Raises:
        tf.errors.FailedPreconditionError: The op runs before ``init``.

    Example::

        shard = dataset.shard(count, tf.cast(hvd.rank_op(), tf.int64))
    """
    return raw.query("rank", name=name)


@compat.entry_point
def size_op(process_set_id: int = 0, name: Optional[str] = None) -> Any:
    """The number of members, or -3 for an unknown id, as an int32 read when the op runs.

    Args:
        process_set_id: The set's ``process_set_id``. 0 is the whole job.
        name: The name of the op.

    Raises:
        tf.errors.FailedPreconditionError: The op runs before ``init``.

    Example::

        rate = 0.1 * tf.cast(hvd.size_op(), tf.float32)
    """
    return raw.query("size", process_set_id, name)


@compat.entry_point
def process_set_included_op(process_set_id: int = 0, name: Optional[str] = None) -> Any:
    """1 on a member, 0 elsewhere, or -3 for an unknown id, as an int32 read when the op runs.

    Args:
        process_set_id: The set's ``process_set_id``. 0 is the whole job.
        name: The name of the op.

    Raises:
        tf.errors.FailedPreconditionError: The op runs before ``init``.

    Example::

        is_member = hvd.process_set_included_op(evens.process_set_id) > 0
    """
    return raw.query("included", process_set_id, name)


@compat.entry_point
def local_rank_op(name: Optional[str] = None) -> Any:
    """This rank's place on its host, as an int32 read when the op runs.

    Args:
        name: The name of the op.

    Raises:
        tf.errors.FailedPreconditionError: The op runs before ``init``.

    Example::

        is_first_here = tf.equal(hvd.local_rank_op(), 0)
    """
    return raw.query("local_rank", name=name)


@compat.entry_point
def local_size_op(name: Optional[str] = None) -> Any:
    """The number of ranks on this host, as an int32 read when the op runs.

    Args:
        name: The name of the op.

    Raises:
        tf.errors.FailedPreconditionError: The op runs before ``init``.

    Example::

        readers = 16 // hvd.local_size_op()
    """
    return raw.query("local_size", name=name)


for _op_type in {*raw.LOCAL_OP_TYPES} - {"HvdTfLookedUp"}:
    tf.no_gradient(_op_type)
