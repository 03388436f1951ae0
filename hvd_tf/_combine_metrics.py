"""``combine_metrics``, which takes both the metrics of a v1 graph and Keras' own."""

from typing import Any, Dict, Mapping

from hvd_tf._core.process_sets import global_process_set
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.training import variable_values
from hvd_tf._tensorflow.training.metrics import GraphMetrics


@compat.entry_point
def combine_metrics(
    metrics: Any, session: Any = None, process_set: Any = global_process_set
) -> Any:
    """Returns what the metrics would be if one process had seen all ranks' examples.

    It adds up the ranks' states, and leaves each rank's own as it was.

    Args:
        metrics: A Keras metric, the ``(value, update)`` pair of a ``tf.metrics`` function, or a
            list or a dict of those.
        session: In graph mode, the one that ran the updates. By default the default session, and
            for Keras metrics then that of Keras.
        process_set: The ranks that take part.

    Returns:
        NumPy values in the structure of ``metrics``, the same on every rank.

    Raises:
        TypeError: Something in ``metrics`` is no metric.
        ValueError: On every rank: a metric's state is not a sum, or the ranks' metrics differ.
            Or there is no session for a graph, or the call is in a ``tf.function``.

    Example::

        auc = tf.compat.v1.metrics.auc(labels, predictions)
        for batch in my_batches:
            session.run(auc[1], batch)
        print(hvd.combine_metrics(auc, session))
    """
    if not tf.executing_eagerly() and compat.function_name(v1.get_default_graph()):
        raise ValueError("combine_metrics runs at once, so call it outside the tf.function.")
    is_one = _is_pair(metrics) or not isinstance(metrics, (Mapping, list, tuple))
    given = [metrics] if is_one else metrics
    named = dict(given if isinstance(given, Mapping) else enumerate(given))
    pairs = {key: each for key, each in named.items() if _is_pair(each)}
    others = {key: named[key] for key in sorted(named, key=str) if key not in pairs}
    for each in others.values():
        if not hasattr(each, "update_state"):
            raise TypeError(f"Expected a Keras metric or a (value, update) pair, not {each!r}.")
    session = compat.raw_session(session) or v1.get_default_session()
    results = _of_pairs(pairs, session, process_set) if pairs else {}
    if others:
        results.update(_of_objects(others, session, process_set))
    if isinstance(given, Mapping):
        return {key: results[key] for key in named}
    return results[0] if is_one else [results[key] for key in named]


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and compat.is_symbolic(value[0])


def _of_pairs(pairs: Dict[Any, Any], session: Any, process_set: Any) -> Dict[Any, Any]:
    if session is None:
        raise ValueError("combine_metrics needs the session that ran the metrics' updates.")
    values = {key: value for key, (value, _) in pairs.items()}
    updates = [update for _, update in pairs.values()]
    found = GraphMetrics({str(key): x for key, x in values.items()}, updates, session.graph)
    own = found.combine(session, process_set)
    try:
        return dict(zip(values, session.run(list(values.values()))))
    finally:
        variable_values.write(own, session)


def _of_objects(named: Dict[Any, Any], session: Any, process_set: Any) -> Dict[Any, Any]:
    # Here, since a script with no Keras metric need not import Keras.
    from hvd_tf._keras import metrics
    from hvd_tf._keras.compat import keras_of

    first = next(iter(named.values()))
    session = None if tf.executing_eagerly() else session or keras_of(first).session()
    groups = [
        metrics.Group([x], x.result, metrics.read_state([x], session)) for x in named.values()
    ]
    return dict(zip(named, metrics.combine(groups, session, process_set)))
