"""Messages from a GPU, and the bitwise reductions, which go through the host."""

import numpy as np
import tensorflow as tf
from harness.device import counters
from harness.ranks import on
from numpy.testing import assert_array_equal

import hvd_tf as hvd

from .test_gpu import environment, needs_pluggable_devices, run_placed, slow_copy, v1  # noqa: F401


@needs_pluggable_devices
@on(2)
def test_an_exchange_between_slow_gpu_ops():
    other, before = 1 - hvd.rank(), counters()["nccl_calls"]
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.float32)
        with tf.device("/gpu:0"):
            sent = hvd.send(slow_copy(fed), other)
            received = slow_copy(hvd.recv([None], tf.float32, other))
        (_, value), devices = run_placed([sent, received], {fed: np.arange(400_000) + hvd.rank()})
    assert_array_equal(value, np.arange(400_000) + other)
    assert devices == {"GPU"} and counters()["nccl_calls"] == before + 2


@needs_pluggable_devices
@on(2)
def test_strings_and_int32_from_a_gpu_to_a_gpu_and_to_a_cpu():
    other = 1 - hvd.rank()
    for words in [b"a", b"bc" * other], [3, 4 + other]:
        with tf.Graph().as_default():
            fed = v1.placeholder(tf.constant(words).dtype)
            with tf.device("/gpu:0"):
                sent = hvd.send(fed, other)
            with tf.device(["/gpu:0", "/cpu:0"][hvd.rank()]):
                received = hvd.recv([None], fed.dtype, other)
            with tf.device("/gpu:0"):
                echo = [hvd.send(received, other), hvd.recv([2], fed.dtype, other)]
            (_, (_, value)), devices = run_placed([sent, echo], {fed: words})
        assert value.tolist() == words
        assert devices == [{"GPU"}, {"GPU", "CPU"}][hvd.rank()]


@needs_pluggable_devices
@on(2)
def test_bitwise_reductions():
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.int64)
        ops = hvd.BitwiseAnd, hvd.BitwiseOr, hvd.BitwiseXor
        outputs = [hvd.allreduce(fed, op=op) for op in ops]
        assert run_placed(outputs, {fed: [3, 6][hvd.rank()]}) == ([2, 7, 5], {"GPU"})
