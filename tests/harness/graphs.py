"""Shorthands for the tests that use TensorFlow."""

import contextlib
import os

import numpy as np
import tensorflow as tf

import hvd_tf as hvd
from harness import reference
from harness.arrays import BFLOAT16

SEVERAL = (2, 3, "2+1")

v1 = tf.compat.v1
v1.logging.set_verbosity(v1.logging.ERROR)
# Tests make their own graphs, so that one job can run both kinds on every TensorFlow.
if os.environ.get("GRAPH_MODE"):
    v1.disable_eager_execution()
elif hvd.is_initialized():
    v1.enable_eager_execution(hvd.session_config())


@contextlib.contextmanager
def session(**config):
    config["use_per_session_threads"] = "inter_op_parallelism_threads" in config
    with tf.Graph().as_default(), v1.Session(
        config=hvd.session_config(v1.ConfigProto(**config))
    ) as s:
        yield s


@contextlib.contextmanager
def control_flow(version):
    was_v2 = v1.control_flow_v2_enabled()
    switch = {False: v1.disable_control_flow_v2, True: v1.enable_control_flow_v2}
    switch[version == 2]()
    try:
        yield
    finally:
        switch[was_v2]()


def to_tensor(array):
    if array.dtype == BFLOAT16:
        return tf.cast(reference.widened(array), tf.bfloat16)
    return tf.constant(array)


def to_array(value):
    value = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if "bfloat16" in str(value.dtype) or value.dtype == tf.bfloat16.as_numpy_dtype:
        return value.view(BFLOAT16)
    return value


def rank_sum():
    return sum(range(hvd.size()))


def everyones(seed, shape, dtype="float32"):
    return [reference.values(seed, rank, shape, dtype) for rank in range(hvd.size())]


def weighted_gradient(function, value):
    """Of the sum of ``function(value)``, times one more than the rank."""
    value = tf.constant(value)
    with tf.GradientTape() as tape:
        tape.watch(value)
        loss = tf.reduce_sum(function(value) * (hvd.rank() + 1.0))
    return tape.gradient(loss, value)
