"""Builds or runs any collective op, given the base of its key and the id of its process set."""

import re
from typing import Any, List, Optional, Sequence

from hvd_tf._core.binding import library
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import (
    build,
    call_site,
    graph_identity,
    keys,
    nodes,
    repeated_calls,
    xla_library,
    xla_shapes,
)

_LOCAL = ("Query", "Iteration", "Countdown", "Demand", "OpenShares", "OpenRefShares", "CloseShares")
LOCAL_OP_TYPES = tuple(nodes.PREFIX + name for name in (*_LOCAL, *nodes.OF_TABLES))

_ops = build.ops()


def is_collective(op_type: str) -> bool:
    return op_type.startswith(nodes.PREFIX) and op_type not in LOCAL_OP_TYPES


def run(
    kind: str,
    base: str,
    set_id: int,
    labels: Sequence[str] = (),
    result_shapes: Any = None,
    counters: Any = None,
    **arguments: Any,
) -> Any:
    """``kind`` is "allreduce" for ``HvdTfAllreduce``, and ``arguments`` are those of that op.

    ``labels`` are texts on which the ranks must agree. ``result_shapes`` are for XLA, where the
    caller knows better than the op does. ``counters`` replace those of the enclosing loops.
    """
    op = getattr(_ops, f"hvd_tf_{kind}")
    if "tensors" in arguments:
        arguments["tensors"] = _convert(arguments["tensors"], base, arguments.get("reduction"))
    arguments.update(labels=list(labels), origin=call_site.here(), process_set=set_id)
    is_exact = isinstance(base, keys.Exact)
    if tf.executing_eagerly() or (
        is_exact and not compat.is_compiled_by_xla(v1.get_default_graph())
    ):
        # TensorFlow keeps a kernel for every set of attributes, so the name goes in as a tensor.
        return op(qualifiers=[tf.constant(base)] if base else [], key="", **arguments)
    graph = v1.get_default_graph()
    if compat.is_compiled_by_xla(graph) and not compat.can_compile_collectives(graph):
        reason = "that needs jit_compile=True, and TensorFlow 2.15 or later"
        raise xla_shapes.refusal(f"the {kind} {base!r}", reason)
    # The two ends of a message build different graphs, so each direction of a pair counts alone.
    direction = (kind, arguments["peer"]) if "peer" in arguments else None
    key = keys.numbered(base, set_id, direction)
    is_compiled = xla_library.is_compiling()
    if is_compiled:
        result_shapes = xla_shapes.prepare(kind, key, arguments, result_shapes)
    if keys.v1_graph() is not None and not (direction or is_exact):
        arguments["graph_number"] = graph_identity.next_number(key, set_id)
        arguments["in_function"] = bool(compat.function_name(graph))
    if keys.v1_graph() is not None and compat.function_name(graph):
        repeated_calls.watch(keys.v1_graph())
    if counters is None:
        counters = [] if is_exact else compat.loop_counters(graph, _ops.hvd_tf_iteration)
    name = "hvd_" + re.sub(r"[^A-Za-z0-9]+", "_", base[-200:]).strip("_")
    outputs = op(qualifiers=counters, key=key, name=name, **arguments)
    if "tensors" in arguments or direction:
        compat.run_independently(tf.nest.flatten(outputs)[0].op)
    return xla_shapes.fixed(kind, outputs, result_shapes) if is_compiled else outputs


def after_earlier_collectives() -> Any:
    """Control dependencies that restore program order, from which a function exempts our ops."""
    graph = v1.get_default_graph()
    is_function = not tf.executing_eagerly() and compat.function_name(graph)
    earlier = graph.get_operations() if is_function else []
    return tf.control_dependencies([op for op in earlier if is_collective(op.type)])


def query(what: str, set_id: int = 0, name: Optional[str] = None) -> Any:
    return _ops.hvd_tf_query(what=what, process_set=set_id, name=name)


def check_dtype(dtype: Any, base: str, reduction: Optional[int] = None) -> None:
    problem = library.dtype_problem(dtype.name, reduction)
    if problem:
        raise TypeError(f"{base!r}: {problem}" if base else problem)


def _convert(values: Sequence[Any], base: str, reduction: Optional[int]) -> List[Any]:
    tensors = [tf.convert_to_tensor(value) for value in values]
    for tensor in tensors:
        check_dtype(tensor.dtype.base_dtype, base, reduction)
    return tensors
