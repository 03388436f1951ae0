"""The private parts of ``tf.xla.experimental.compile``, which marks the ops of one cluster."""

import functools
from typing import Any, Callable, List

from tensorflow.python.compiler.xla import xla

from hvd_tf._tensorflow.compat import tf, v1

_CLUSTER = xla._XLA_COMPILE_ATTR


def watch(on_cluster: Callable[[List[Any]], None]) -> None:
    """Reports the ops of each cluster as soon as it is built."""
    report = xla.XLACompileContext.report_unsupported_operations
    cluster_output = xla.xla_ops.xla_cluster_output

    @functools.wraps(report)
    def report_unsupported_operations(context: Any) -> None:
        report(context)
        # Ops are listed in the order of their making, and the cluster's come after its pivot.
        ops = context._pivot.graph.get_operations()
        later = ops[ops.index(context._pivot) :]
        on_cluster([op for op in later if _CLUSTER in op.node_def.attr])

    @functools.wraps(cluster_output)
    def xla_cluster_output(tensor: Any, name: Any = None) -> Any:
        """That op has no kernel: it only marks an edge of a cluster."""
        is_in_cluster = _CLUSTER in tensor.op.node_def.attr
        return cluster_output(tensor, name) if is_in_cluster else tf.identity(tensor, name)

    xla.XLACompileContext.report_unsupported_operations = report_unsupported_operations
    xla.xla_ops.xla_cluster_output = xla_cluster_output


def leave_cluster(op: Any, is_compilable: bool) -> None:
    """Gives a compilable op the marks of ``tf.xla.experimental.jit_scope`` in its place."""
    cluster = op.get_attr(_CLUSTER)
    op._clear_attr(_CLUSTER)
    if is_compilable:
        op._set_attr("_XlaCompile", v1.AttrValue(b=True))
        op._set_attr("_XlaScope", v1.AttrValue(s=cluster))
