"""The TensorFlow interface. ``hvd_tf`` lists the public names."""

# Importing any part registers the ops and their gradients, which saved graphs need too.
from hvd_tf._core.restarts import handover
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import xla_clusters
from hvd_tf._tensorflow.ops import (  # noqa: F401
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    join,
    queries,
    reducescatter,
    send_receive,
)
from hvd_tf._tensorflow.tables import gradients  # noqa: F401
from hvd_tf._tensorflow.xla import clusters, functions

compat.watch_functions(functions.on_definition, functions.on_call)
xla_clusters.watch(clusters.on_cluster)
if handover.is_on():
    from hvd_tf._tensorflow.session import restarts

    restarts.watch_sessions()
