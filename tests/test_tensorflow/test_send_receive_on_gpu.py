"""What goes through the host from a GPU: messages, and the bitwise reductions."""

import numpy as np
import tensorflow as tf
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf as hvd

from .test_gpu import environment, needs_pluggable_devices, run_placed, slow_copy, v1  # noqa: F401


@needs_pluggable_devices
@on(2)
def test_an_exchange_between_slow_gpu_ops():
    other = 1 - hvd.rank()
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.float32)
        with tf.device("/gpu:0"):
            sent = hvd.send(slow_copy(fed), other)
            received = slow_copy(hvd.recv([None], tf.float32, other))
        (_, value), devices = run_placed([sent, received], {fed: np.arange(400_000) + hvd.rank()})
    assert_array_equal(value, np.arange(400_000) + other)
    assert devices == {"GPU"}


@needs_pluggable_devices
@on(2)
def test_bitwise_reductions():
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.int64)
        ops = hvd.BitwiseAnd, hvd.BitwiseOr, hvd.BitwiseXor
        outputs = [hvd.allreduce(fed, op=op) for op in ops]
        assert run_placed(outputs, {fed: [3, 6][hvd.rank()]}) == ([2, 7, 5], {"GPU"})
