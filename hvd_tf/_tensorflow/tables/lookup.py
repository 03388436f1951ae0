"""Looks ids up in tables: the distinct ids go to their owners, and the vectors come back."""

import collections
import weakref
from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

import numpy as np

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import runs, tf, v1
from hvd_tf._tensorflow.ops import build, nodes
from hvd_tf._tensorflow.tables import gradients, partial_restores, parts
from hvd_tf._tensorflow.tables.parts import Part

_ops = build.ops()
_SPARSE_LOOKUPS = "sparse lookups"


class _Exchange(NamedTuple):
    """One lookup of a v1 graph, as a rank with no more input runs it."""

    feeds: Dict[Any, Any]
    are_all_done: Any
    reply: Any


def dense(variables: Sequence[Any], ids: Sequence[Any]) -> List[Any]:
    """The vectors for ids of any shape, by one exchange for all the tables."""
    ids = [_as_ids(each) for each in ids]
    found = list(map(parts.of, variables))
    wanted = [(part, tf.reshape(each, [-1]), 0) for part, each in zip(found, ids) if part]
    vectors = iter(_exchange(wanted) if wanted else [])
    results = []
    for variable, part, each in zip(variables, found, ids):
        if part is None:
            results.append(tf.gather(compat.backing(variable), each))
            continue
        width = part.blocks.width
        result = next(vectors)
        if each.shape.ndims != 1:
            result = tf.reshape(result, tf.concat([tf.shape(each), [width]], 0))
        result.set_shape(each.shape.concatenate([width]))
        results.append(result)
    return results


def as_small_table(part: Part, ids: Any, keeps_negative: bool) -> Tuple[Any, Any]:
    """The vectors of a SparseTensor's ids, and ids for those, for TensorFlow's sparse lookups.

    Its first row is that of id 0, with which they fill empty rows. With ``keeps_negative``, a
    negative id stays for them to drop, and is no error.
    """
    values = _as_ids(ids.values)
    places = tf.range(1, tf.size(values, out_type=tf.int64) + 1)
    if keeps_negative:
        places, values = v1.where_v2(values < 0, values, places), tf.maximum(values, 0)
    (vectors,) = _exchange([(part, tf.pad(values, [[1, 0]]), _next_group(part))])
    return vectors, tf.SparseTensor(ids.indices, places, ids.dense_shape)


def _next_group(part: Part) -> int:
    """TensorFlow merges the repeated ids of each sparse lookup, which changes the norm."""
    if tf.executing_eagerly():
        counts, where = part.attachments, gradients.OF_THIS_PASS
    else:
        counts = part.attachments.setdefault(_SPARSE_LOOKUPS, weakref.WeakKeyDictionary())
        where = compat.outermost_graph(v1.get_default_graph())
    counts[where] = counts.get(where, 0) % (gradients.GROUPS - 1) + 1
    return counts[where]


def _as_ids(ids: Any) -> Any:
    ids = tf.convert_to_tensor(ids)
    if not ids.dtype.is_integer and ids.shape.num_elements() != 0:  # [] converts to floats
        raise TypeError(f"The ids of a ShardedEmbedding must be integers, not {ids.dtype.name}.")
    return tf.cast(ids, tf.int64)


def _exchange(wanted: Sequence[Tuple[Part, Any, int]]) -> List[Any]:
    """Each is a table, a vector of ids, and the group of its gradient's rows."""
    tables = [part for part, _, _ in wanted]
    what = parts.title(tables)
    if not tf.executing_eagerly() and compat.is_compiled_by_xla(v1.get_default_graph()):
        raise ValueError(
            f"XLA cannot compile a lookup in {what}, since the number of rows that travel changes "
            "from step to step. Look the vectors up outside the compiled function."
        )
    attributes = [part.blocks.attributes(part.rank) for part in tables]
    labels = [part.blocks.label() for part in tables]
    all_ids, is_done, feeds = [ids for _, ids, _ in wanted], False, {}
    is_in_session = tables[0].graph is not None and tables[0].graph is v1.get_default_graph()
    if tables[0].graph is None:
        partial_restores.complete_before_lookup(tables)
    with compat.colocate_with(None, ignore_existing=True), tf.device("/cpu:0"):
        if is_in_session:
            all_ids = [v1.placeholder_with_default(ids, [None]) for ids in all_ids]
            is_done = v1.placeholder_with_default(False, [])
            feeds = {is_done.name: True, **{x.name: np.zeros(0, np.int64) for x in all_ids}}
        split = [_ops.hvd_tf_split_ids(x, is_done, **a) for x, a in zip(all_ids, attributes)]
        asked = gradients.alltoall(
            f"ids for {what}", labels, [x.distinct for x in split], [x.splits for x in split]
        )
        splits = [asked.received_splits]
        splits = tf.split(splits[0], len(tables)) if len(tables) > 1 else splits
        own = [_ops.hvd_tf_own_ids(*x, **a) for *x, a in zip(asked.outputs, splits, attributes)]
        rows = [tf.stop_gradient(tf.gather(x.variable, y.own_rows)) for x, y in zip(tables, own)]
        check = [partial_restores.check_after_first_run(tables)] if is_in_session else []
        with tf.control_dependencies(check):
            reply = gradients.alltoall(f"rows of {what}", labels, rows, [x.own_splits for x in own])
        if is_in_session:
            known = runs.attachments(tables[0].graph).setdefault(_Exchange, [])
            known.append(_Exchange(feeds, own[0].are_all_done, reply.outputs[0].op))
        return [
            gradients.attached(tf.gather(vectors, sent.places), ids, part, group)
            for (part, ids, group), vectors, sent in zip(wanted, reply.outputs, split)
        ]


def serve_until_all_are_done(session: Any, fetched_ops: Sequence[Any]) -> None:
    """For a rank whose input has ended: answers the lookups of the others' runs of these ops."""
    ops = nodes.with_earlier(fetched_ops)
    exchanges = [x for x in runs.attachments(session.graph).get(_Exchange, []) if x.reply in ops]
    feeds = dict(collections.ChainMap(*(each.feeds for each in exchanges)))
    fetches = [x.are_all_done for x in exchanges], [x.reply for x in exchanges]
    while exchanges and not all(session.run(fetches, feeds)[0]):
        pass
