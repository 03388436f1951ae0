"""Sends the rows of tables' gradients to their owners.

A script may change a gradient at any stage, which gives new tensors. So each row's index says what
it is, for a part of ``n`` rows in a table of ``rows``:

- ``0`` to ``n - 1``: a row of this rank's part, which has arrived.
- ``n``: the row that stands for all other ranks' rows. It has their norm, and any overflow of
  theirs, so that clipping and loss scaling act as in one process. The rule never gets it.
- ``id + rows * (1 + GROUPS * rank + group)``: a row that is yet to be sent. The rows of one id in
  one group are merged, except in group 0.

An optimizer that knows nothing of this fails on an index that is out of range.
"""

from typing import Any, List, Sequence

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import build, raw
from hvd_tf._tensorflow.tables.parts import Part, title

GROUPS = 256  # as in shim/table_rows.h
OF_THIS_PASS = "sparse lookups of an eager backward pass"

_ops = build.ops()


def alltoall(base: str, labels: Sequence[str], tensors: List[Any], splits: List[Any]) -> Any:
    all_splits = tf.concat(splits, 0) if len(splits) > 1 else splits[0]
    return raw.run("alltoall", base, 0, labels, tensors=tensors, splits=all_splits, equal=False)


def attached(vectors: Any, ids: Any, part: Part, group: int) -> Any:
    """The vectors of these ids, with a gradient that goes to the part."""
    offset = part.blocks.rows * (1 + GROUPS * part.rank + group)
    return _ops.hvd_tf_looked_up(
        vectors, ids, part.variable.handle, index_offset=offset, dense_rows=len(part.rows)
    )


@tf.RegisterGradient("HvdTfLookedUp")
def _gradient(op: Any, grad: Any) -> List[Any]:
    ids = op.inputs[1]
    if isinstance(grad, tf.IndexedSlices):
        ids, grad = tf.gather(ids, grad.indices), grad.values
    shape = [op.get_attr("dense_rows"), int(op.outputs[0].shape[1])]
    grad.set_shape([None, shape[1]])
    indices = ids + op.get_attr("index_offset")
    return [None, None, tf.IndexedSlices(grad, indices, tf.constant(shape, tf.int64))]


def check_options(options: ReductionOptions, part: Part) -> None:
    problem = None
    if options.op not in (reductions.Average, reductions.Sum):
        problem = f"op={reductions.NAMES[options.op]}: its rows are only summed or averaged"
    elif options.process_set is not global_process_set:
        problem = f"{options.process_set}: its rows are spread over the whole job"
    elif options.sync_every > 1:
        problem = f"sync_every={options.sync_every}: no rank can take a step alone"
    if problem:
        raise ValueError(f"{part} cannot go with {problem}.")


def check_sparse(grad: Any, part: Part) -> None:
    """Also marks the end of a backward pass."""
    part.attachments.pop(OF_THIS_PASS, None)
    if not isinstance(grad, tf.IndexedSlices):
        raise ValueError(
            f"The gradient of {part} is dense. Use its variable only through lookups outside "
            "tf.cond and tf.while_loop, and leave it out of any sum over all weights."
        )


def sent(
    grads: Sequence[Any], tables: Sequence[Part], prefix: str, is_mean: bool, merges: bool
) -> List[Any]:
    """A collective. ``merges`` is for gradients that only a rule sees which sums repeated rows."""
    order = sorted(range(len(tables)), key=lambda i: tables[i].key)
    what = title([tables[i] for i in order])
    labels = [*(tables[i].blocks.label() for i in order), f"mean {is_mean}, merged {merges}"]
    attributes = [dict(tables[i].blocks.attributes(tables[i].rank), merges=merges) for i in order]
    for grad, part in zip(grads, tables):
        check_sparse(grad, part)
        part.is_trained = True
    with tf.device("/cpu:0"):
        split = [
            _ops.hvd_tf_split_rows(*_rows_of(grads[i]), is_mean=is_mean, **each)
            for i, each in zip(order, attributes)
        ]
        arrived = alltoall(
            f"{prefix}gradient of {what}",
            labels,
            [tensor for each in split for tensor in each[:2]],
            [each.splits for each in split for _ in range(2)],
        ).outputs
        pairs = zip(arrived[::2], arrived[1::2], attributes)
        own = [_ops.hvd_tf_own_rows(indices, values, **each) for indices, values, each in pairs]
        mine = tf.stack([each.squares for each in own])
        base = f"{prefix}norm of the gradient of {what}"
        (total,) = raw.run("allreduce", base, 0, tensors=[mine], reduction=reductions.Sum)
        results = {}
        for i, each, norm in zip(order, own, tf.split(tf.sqrt(total - mine), len(own))):
            blocks = tables[i].blocks
            last = tf.pad(tf.cast(norm, blocks.dtype), [[0, 0], [0, blocks.width - 1]])
            values = tf.concat([each.output_values, last], 0)
            values.set_shape([None, blocks.width])
            results[i] = tf.IndexedSlices(values, each.output_indices, _sent_shape(tables[i]))
    return [results[i] for i in range(len(order))]


def zero(part: Part) -> Any:
    """What ``sent`` gives if no rank has any rows."""
    norm = tf.zeros([1, part.blocks.width], part.blocks.dtype)
    return tf.IndexedSlices(norm, tf.constant([len(part.rows)], tf.int64), _sent_shape(part))


def _sent_shape(part: Part) -> Any:
    return tf.constant([len(part.rows) + 1, part.blocks.width], tf.int64)


def _rows_of(grad: Any) -> List[Any]:
    return [tf.cast(grad.indices, tf.int64), grad.values]


def was_sent(grad: Any, part: Part) -> Any:
    """A boolean that is the same on all ranks. Only rows that have arrived can be made dense."""
    if not isinstance(grad, tf.IndexedSlices):
        return True
    return tf.reduce_any(tf.equal(grad.indices, len(part.rows)))


def to_apply(grad: Any, part: Part) -> Any:
    """An ordinary gradient of the part's variable. Some of Keras' clipping and scaling is dense."""
    count = len(part.rows)
    if not isinstance(grad, tf.IndexedSlices):
        if grad.shape[0] == count:
            check_sparse(grad, part)
        return grad[:count]
    with tf.device("/cpu:0"):
        attributes = part.blocks.attributes(part.rank)
        indices, values = _ops.hvd_tf_rows_to_apply(*_rows_of(grad), **attributes)
    return tf.IndexedSlices(values, indices, tf.constant([count, part.blocks.width], tf.int64))
