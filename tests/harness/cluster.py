"""A real Ray on loopback."""

import contextlib
import os
import socket
import time
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from harness.launch import ROOT, TESTS

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        [str(ROOT), str(TESTS), str(ROOT / "examples"), str(ROOT / "compat")]
    ),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for binding to loopback alone
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # else gRPC's handlers kill some forks of Ray Client's proxy
    "UCX_TLS": "sm,self",  # for MPI between the nodes, since UCX finds no TCP route on loopback
}
OUR_ACTORS = ("BaseHorovodWorker", "Coordinator", "ElasticWorker")


@contextlib.contextmanager
def running(*nodes):
    """Takes each node's options. Yields the cluster's address, and that for Ray Client."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with contextlib.ExitStack() as stack:
        # Even with reporting off, Ray asks the cloud's metadata address where it runs. This
        # socket does not listen, so as a proxy it ends those requests on loopback.
        dead_end = stack.enter_context(socket.socket())
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        proxies = dict(http_proxy=proxy, https_proxy=proxy, no_proxy="127.0.0.1,localhost")
        stack.enter_context(mock.patch.dict(os.environ, {**ENVIRONMENT, **proxies}))
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        cluster = Cluster()
        try:
            head = dict(include_dashboard=False, ray_client_server_port=port)
            for options in [{**head, **nodes[0]}, *nodes[1:]]:
                cluster.add_node(node_ip_address="127.0.0.1", **options)
            yield cluster.address, f"ray://127.0.0.1:{port}"
        finally:
            ray.shutdown()
            cluster.shutdown()


def connect(address):
    ray.shutdown()
    ray.init(address, **({} if "://" in address else {"_node_ip_address": "127.0.0.1"}))


def assert_nothing_is_left():
    def leftovers():
        actors = ray._private.state.actors().values()
        ours = [a for a in actors if a["ActorClassName"] in OUR_ACTORS]
        groups = ray.util.placement_group_table().values()
        return [a for a in ours if a["State"] != "DEAD"] + [
            group for group in groups if group["state"] != "REMOVED"
        ]

    deadline = time.monotonic() + 5
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not leftovers()
