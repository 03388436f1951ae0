"""TensorFlow places and runs the GPU kernels, on a pluggable device backed by the CUDA double."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from harness import build, reference
from harness.launch import TESTS
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

v1 = tf.compat.v1
needs_pluggable_devices = pytest.mark.skipif(tf.__version__ < "2", reason="1.15 has none")
if "TEST_DEVICE" in os.environ:
    from tensorflow.python.framework import load_library

    load_library.load_pluggable_device_library(os.environ["TEST_DEVICE"])


def environment():
    env = build.with_doubles()
    plugin = Path(env["TMPDIR"], "device.so")
    if not plugin.exists():
        flags = ["-isystem", tf.sysconfig.get_include(), *tf.sysconfig.get_link_flags()]
        sources = [TESTS / "gpu" / "tensorflow_device.cc", env["_HVD_TF_CUDA_DOUBLE"]]
        build.shared_library(plugin, *sources, *flags)
    return {**env, "TEST_DEVICE": str(plugin)}


def run_placed(fetches, feeds):
    """The values, and the kinds of device on which the collectives ran."""
    config = hvd.session_config()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # it would ask the real CUDA
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
    with v1.Session(config=config) as session:
        values = session.run(fetches, feeds, options, metadata)
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    return values, {node.device.split(":")[-2] for node in nodes if "key" in node.attr}


def slow_copy(tensor):
    return v1.get_default_graph().create_op("SlowCopy", [tensor], [tf.float32]).outputs[0]


def test_every_op_has_a_gpu_kernel():
    from tensorflow.python.framework import kernels

    assert callable(hvd.allreduce)
    names = "Allreduce Broadcast Allgather Alltoall Reducescatter Barrier Join Query Iteration"
    for op in names.split():
        registered = kernels.get_registered_kernels_for_op(f"HvdTf{op}").kernel
        assert sorted(kernel.device_type for kernel in registered) == ["CPU", "GPU"]


@needs_pluggable_devices
@on(2)
@pytest.mark.parametrize("dtype", [name for name in reference.DTYPES if name != "bfloat16"])
def test_every_collective_runs_on_the_gpu(dtype):
    arrays = [reference.values(0, rank, (3, 1000), dtype) for rank in range(2)]
    op = reference.reductions_for(dtype)[1]
    with tf.Graph().as_default():
        with tf.device("/cpu:0"):
            fed = v1.placeholder(dtype)
        outputs = [hvd.allreduce(fed, op=op), hvd.broadcast(fed, 1), hvd.allgather(fed)]
        outputs.append(hvd.alltoall(fed, [1, 2])[0])
        if dtype != "bool":
            outputs.append(hvd.reducescatter(fed, op=op))
        values, devices = run_placed(outputs, {fed: arrays[hvd.rank()]})
    assert devices == {"GPU"}
    total = reference.reduced(arrays, op)
    swapped = np.vstack([np.split(array, [1])[hvd.rank()] for array in arrays])
    answers = [total, arrays[1], np.vstack(arrays), swapped, np.split(total, [2])[hvd.rank()]]
    for value, expected in zip(values, answers):
        reference.assert_matches(value, expected)


@needs_pluggable_devices
@on(2)
def test_collectives_between_slow_gpu_ops():
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.float32)
        with tf.device("/gpu:0"):
            mean = hvd.allreduce(slow_copy(fed), compression=hvd.Compression.fp16)
            rows = hvd.allgather(slow_copy(hvd.broadcast(slow_copy(mean), 0)))
            result = slow_copy(hvd.allreduce(slow_copy(rows), op=hvd.Sum))
        for step in range(3):
            value, devices = run_placed(result, {fed: np.full(400_000, step + hvd.rank())})
            assert_array_equal(value, np.full(800_000, 2 * step + 1))
            assert devices == {"GPU"}


@needs_pluggable_devices
@on(2)
def test_int32_from_host_memory_beside_floats():
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.float32)
        with tf.device("/gpu:0"):  # both of these int32 ops keep their output on the host
            outputs = hvd.grouped_allreduce([tf.shape(fed), hvd.rank_op(), fed], op=hvd.Sum)
        values, devices = run_placed(outputs, {fed: np.ones(5)})
    assert devices == {"GPU"} and [value.tolist() for value in values] == [[10], 1, [2] * 5]


@needs_pluggable_devices
@on(2)
@pytest.mark.parametrize("dense, sparse", [("GPU", "CPU"), ("CPU", "GPU")])
def test_device_dense_and_device_sparse(dense, sparse):
    places = dict(
        device_dense=f"/device:{dense}:0", device_sparse=f"/device:{sparse}:0", op=hvd.Sum
    )
    with tf.Graph().as_default():
        values, indices = v1.placeholder(tf.float32), v1.placeholder(tf.int32)
        feeds = {values: [hvd.rank()], indices: [7]}
        total, devices = run_placed(hvd.allreduce(values, **places), feeds)
        assert (total, devices) == (1, {dense})
        slices, devices = run_placed(
            hvd.allreduce(tf.IndexedSlices(values, indices), **places), feeds
        )
        assert (slices.values.tolist(), slices.indices.tolist(), devices) == (
            [0, 1],
            [7, 7],
            {sparse},
        )


@needs_pluggable_devices
@on(2)
def test_strings_stay_on_the_cpu_and_eager_calls_run_on_the_gpu():
    with tf.Graph().as_default():
        assert run_placed(hvd.broadcast(str(hvd.rank()), 1), {}) == (b"1", {"CPU"})
    result = hvd.allreduce(np.full(3, hvd.rank(), np.float32), name="eager")
    assert "GPU:0" in result.device
    assert_allclose(result, 0.5)
