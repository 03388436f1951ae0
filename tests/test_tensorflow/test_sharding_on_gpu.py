"""The sharded optimizer's GPU kernels, on the pluggable device that the CUDA double backs."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf as hvd
from test_tensorflow.test_gpu import environment, needs_pluggable_devices, slow_copy, v1

assert environment


def delayed_copy(self, grad, var):
    """The device has no arithmetic. So the weight takes the slot, and the slot the gradient."""
    slot = self.get_slot(var, "momentum")
    with tf.control_dependencies([var.assign(slow_copy(slot.read_value()), read_value=False)]):
        return slot.assign(slow_copy(grad), read_value=False)


@needs_pluggable_devices
@on(2)
@pytest.mark.legs("latest")
def test_shares_are_reduced_updated_and_gathered_on_the_gpu():
    config = hvd.session_config(v1.ConfigProto(allow_soft_placement=True))
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # it would ask the real CUDA
    ramp = np.arange(100_003, dtype=np.float32)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        weight, fed = v1.Variable(ramp, use_resource=True), v1.placeholder(tf.float32, ramp.shape)
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1, 1), sharded=True)
        with tf.device("/cpu:0"):
            loss = tf.reduce_sum(weight * fed)
        with mock.patch.object(v1.train.MomentumOptimizer, "_resource_apply_dense", delayed_copy):
            step = optimizer.minimize(loss, colocate_gradients_with_ops=True)
        slot = optimizer.get_slot(weight, "momentum")
        session.run(v1.global_variables_initializer())
        session.run(slot.assign(ramp))
        options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        for i in range(1, 4):
            session.run(step, {fed: ramp + i + 2 * hvd.rank() - 1}, options, metadata)
            assert_array_equal(session.run([weight, slot]), [ramp + i - 1, ramp + i])
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    ours = {(node.op[5:], node.device.split(":")[-2]) for node in nodes if "HvdTf" in node.op}
    kinds = ["ReduceShares", "ShareMemory", "OpenShares", "CloseShares", "GatherShares"]
    assert ours == {(kind, "GPU") for kind in kinds}
