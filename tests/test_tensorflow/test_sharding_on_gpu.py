"""The sharded optimizer's GPU kernels, on the pluggable device that the CUDA double backs."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf as hvd
from test_tensorflow.test_gpu import environment, needs_pluggable_devices, slow_copy, v1

assert environment
RAMP = np.arange(100_003, dtype=np.float32)


def delayed_copy(self, grad, var):
    """The device has no arithmetic. So the weight takes the gradient."""
    return var.assign(slow_copy(grad), read_value=False)


@contextlib.contextmanager
def training(optimizer):
    """Gives a session, the weight, the step, and the placeholder that is the gradient."""
    config = hvd.session_config(v1.ConfigProto(allow_soft_placement=True))
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # it would ask the real CUDA
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        weight = v1.Variable(RAMP, use_resource=True, name="ramp")
        fed = v1.placeholder(tf.float32, RAMP.shape)
        with tf.device("/cpu:0"):
            loss = tf.reduce_sum(weight * fed)
        with mock.patch.object(type(optimizer), "_resource_apply_dense", delayed_copy):
            sharded = hvd.DistributedOptimizer(optimizer, sharded=True)
            step = sharded.minimize(loss, colocate_gradients_with_ops=True)
        session.run(v1.global_variables_initializer())
        yield session, weight, step, fed


@needs_pluggable_devices
@on(2)
@pytest.mark.legs("latest")
def test_a_rule_without_slots_runs_on_the_gpu():
    with training(v1.train.GradientDescentOptimizer(1)) as (session, weight, step, fed):
        options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        for i in range(1, 4):
            session.run(step, {fed: RAMP + i + 2 * hvd.rank() - 1}, options, metadata)
            assert_array_equal(session.run(weight), RAMP + i)
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    ours = {(node.op[5:], node.device.split(":")[-2]) for node in nodes if "HvdTf" in node.op}
    kinds = ["ReduceShares", "ShareMemory", "OpenShares", "CloseShares", "GatherShares"]
    assert {each for each in ours if each[0] != "Countdown"} == {(kind, "GPU") for kind in kinds}


@needs_pluggable_devices
@on(2)
@pytest.mark.legs("latest")
def test_slots_on_the_gpu_are_refused():
    with training(v1.train.MomentumOptimizer(1, 1)) as (session, weight, step, fed):
        message = "sharded=True .* 'ramp' is on a GPU.* Drop sharded=True"
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            session.run(step, {fed: RAMP + 1})
        assert_array_equal(session.run(weight), RAMP)
