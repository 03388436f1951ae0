"""The collectives that carry no tensor."""

from typing import Any

from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, raw


@compat.entry_point
def barrier(process_set: Any = global_process_set) -> Any:
    """Waits for every member: at once when eager, and otherwise when the returned op runs."""
    with _after_earlier_collectives():
        return raw.barrier(keys.base("barrier", None, [], False), id_of(process_set))


@compat.entry_point
def join() -> Any:
    """Says that this rank has no more data, and waits until all have. Gives the last to join."""
    with _after_earlier_collectives():
        return raw.join("<join>")


def _after_earlier_collectives() -> Any:
    """In a function, the other collectives are exempt from program order."""
    graph = v1.get_default_graph()
    is_function = not tf.executing_eagerly() and compat.function_name(graph)
    earlier = graph.get_operations() if is_function else []
    return tf.control_dependencies([op for op in earlier if op.type in raw.OP_TYPES])
