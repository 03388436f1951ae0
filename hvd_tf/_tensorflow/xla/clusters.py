"""Collectives inside ``tf.xla.experimental.compile``.

That function builds ops in the caller's graph, and TensorFlow would compile them as one cluster,
with no place for ``lowering.py``. So a cluster that holds any of our ops is given to
auto-clustering instead, which compiles the ops around ours and leaves those as they are.
"""

from typing import Any, Dict, List

from hvd_tf._tensorflow.compat import runs, xla_clusters
from hvd_tf._tensorflow.ops import nodes


def on_cluster(ops: List[Any]) -> None:
    bodies = runs.function_bodies(ops[0].graph) if ops else {}
    verdicts: Dict[str, bool] = {}  # by function

    def holds_ours(node: Any) -> bool:
        for name in nodes.callee_names(node):
            if name in bodies:
                verdicts[name] = any(map(holds_ours, bodies.pop(name)))
            if verdicts.get(name):
                return True
        return nodes.original(node).op.startswith(nodes.PREFIX)

    are_ours = [holds_ours(op.node_def) for op in ops]
    if any(are_ours):
        for op, is_ours in zip(ops, are_ours):
            xla_clusters.leave_cluster(op, is_compilable=not is_ours)
