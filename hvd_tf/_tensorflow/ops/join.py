"""Training on while some ranks have run out of data."""

from typing import Any

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import raw


@compat.entry_point
def join() -> Any:
    """Says that this rank has no more data, and waits until all ranks have said so.

    Meanwhile the rank brings nothing to the others' allreduces and allgathers.

    Returns:
        The last rank to join, as an int32 tensor.

    Raises:
        tf.errors.UnknownError: A rank has left the job.

    Example::

        for batch in my_batches:
            session.run(train_op, batch)
        session.run(hvd.join())
    """
    with raw.after_earlier_collectives():
        return raw.run("join", "<join>", 0)


tf.no_gradient("HvdTfJoin")
