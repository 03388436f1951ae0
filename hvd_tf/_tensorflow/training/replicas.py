"""Checks that every rank still holds the same model."""

import types
from typing import Any, Iterable, List, Optional

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import replicas
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import allgather, keys, raw
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training import replica_set
from hvd_tf._tensorflow.training.variables import flatten
from hvd_tf._tensorflow.xla import library as xla_library
from hvd_tf._tensorflow.xla import shapes as xla_shapes

_NUMPY_AS_OPS = types.SimpleNamespace(
    sort=tf.sort,
    count_nonzero=tf.math.count_nonzero,
    equal=tf.equal,
    not_equal=tf.not_equal,
    where=v1.where_v2,
)


@compat.entry_point
def check_replicas(
    variables: Optional[Iterable[Any]] = None, process_set: Any = global_process_set
) -> Any:
    """Checks that all ranks hold the same values: at once when eager, else when the op runs.

    Eight bytes travel for each variable.

    Args:
        variables: By default, the graph's trainable ones.
        process_set: The ranks that take part.

    Raises:
        ValueError: There are no variables, or the call is in a function that XLA compiles.
        tf.errors.InvalidArgumentError: On every rank, naming the variables that differ.

    Example::

        session.run(hvd.check_replicas())
    """
    if xla_library.is_compiling():
        raise xla_shapes.refusal("check_replicas", "it would drop the assertion")
    set_id = id_of(process_set)
    chosen = flatten(v1.trainable_variables() if variables is None else variables)
    if not chosen:
        raise ValueError("check_replicas has no variables. Pass model.trainable_variables.")
    chosen = [each for each in chosen if not parts.find(each)]
    if not chosen:
        return None if tf.executing_eagerly() else tf.no_op()
    members = sorted(zip(keys.of_variables(chosen), chosen), key=lambda pair: pair[0])
    names = [k.path if k.base == k.path else f"{k.path} ({k.base})" for k, _ in members]
    with tf.device("/cpu:0"), v1.name_scope("check_replicas"):
        mine = [[[_checksum(variable) for _, variable in members]], [raw.query("rank")]]
        sums, ranks = allgather.by_key(
            mine, f"{keys.model_prefix(set_id)}check_replicas", set_id, names
        )
        is_same = tf.reduce_all(tf.equal(sums, sums[:1]))
        verdict = compat.cond(
            is_same,
            lambda: tf.group([]),
            lambda: tf.group([tf.Assert(is_same, [_describe(sums, ranks, names)])]),
        )
        return None if tf.executing_eagerly() else tf.group(verdict)


def _checksum(variable: Any) -> Any:
    value = tf.convert_to_tensor(compat.backing(variable))[None]
    if value.shape.num_elements() == 0:
        return tf.constant(0, tf.int64)
    return tf.bitcast(tf.fingerprint(value)[0], tf.int64)


def _describe(sums: Any, ranks: Any, names: List[str]) -> Any:
    """As ``replicas.describe``, in ops."""
    differs = replicas.outvoted(sums, tf.size(ranks, out_type=tf.int64), _NUMPY_AS_OPS)
    words = v1.where_v2(differs, tf.as_string(ranks)[:, None] + " ", "")
    odd_ranks = tf.strings.strip(tf.strings.reduce_join(words, axis=0))
    lines = tf.constant(names) + " on rank " + tf.strings.regex_replace(odd_ranks, " ", ", ")
    lines = tf.boolean_mask(lines, tf.reduce_any(differs, axis=0))
    listed = tf.strings.reduce_join(lines[: replicas.SHOWN], separator="; ")
    start, middle, end = replicas.MESSAGE.split("{}")
    return start + tf.as_string(tf.size(lines)) + middle + listed + end


class CheckReplicasHook(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Runs ``check_replicas`` after the first step, and every so many steps from there.

    Args:
        every_n_steps: The period.
        variables: By default, the graph's trainable ones.

    Raises:
        ValueError: The period is not a positive integer.
        tf.errors.InvalidArgumentError: On every rank, naming the variables that differ.

    Example::

        hvd.MonitoredTrainingSession(hooks=[hvd.CheckReplicasHook(1000)])
    """

    def __init__(self, every_n_steps: int, variables: Optional[Iterable[Any]] = None) -> None:
        super().__init__()
        self._schedule = replicas.Schedule(every_n_steps)
        self._variables = None if variables is None else list(variables)

    def begin(self) -> None:
        self._check = check_replicas(self._variables)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        # The check gets a run of its own, since the step's updates would race with it.
        if self._schedule.is_due():
            replica_set.finish_rounds(run_context.session)
            run_context.session.run(self._check)
