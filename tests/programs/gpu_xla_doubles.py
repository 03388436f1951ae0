"""Calls our custom call as XLA would on a GPU, over the doubles, which cannot run XLA's kernels."""

import contextlib
import ctypes

import numpy as np
import tensorflow as tf
from harness.device import DeviceArray, device, to_device, to_host
from numpy.testing import assert_array_equal

import hvd_tf as hvd
from hvd_tf._tensorflow.xla import library

POINTER = ctypes.c_void_p


def last_stage(function, array):
    """The attributes of the custom call that a compiled function ends with."""
    traced = tf.function(function, jit_compile=True).get_concrete_function(tf.constant(array))
    return [node.attr for node in traced.function_def.node_def if "backend_config" in node.attr][-1]


def call(stage, tensor):
    """Returns the results, or else the message of the failure."""
    shapes = [tf.TensorShape(shape) for shape in stage["result_shapes"].list.shape]
    token, *results = [DeviceArray(shape, np.float32).poison() for shape in shapes]
    buffers = [token, *[tensor] * len(results), token, *results]
    pointers = (POINTER * len(buffers))(*(each.pointer for each in buffers))
    text, status = stage["backend_config"].s, (POINTER * 8)()  # an empty std::optional<std::string>
    arguments = device().stream, pointers, text, ctypes.c_size_t(len(text)), status
    library.load().hvdtf_xla_on_gpu(*arguments)
    tensor.poison()  # XLA reuses an operand's memory for whatever it queues next
    return ctypes.string_at(status[0]).decode() if status[0] else results


def every_collective(x):
    total = hvd.allreduce(x, op=hvd.Sum, compression=hvd.Compression.fp16)
    return total, hvd.broadcast(x, 1), hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x)


hvd.init()
rank = hvd.rank()
arrays = [np.arange(1000, dtype=np.float32).reshape(4, -1) + each for each in range(2)]
expected = [sum(arrays), arrays[1], np.vstack(arrays)]
expected += [np.vstack([np.split(x, 2)[rank] for x in arrays]), np.split(sum(arrays) / 2, 2)[rank]]
stage = last_stage(every_collective, arrays[rank])
# The first call connects NCCL. In the others, the host must return while a GPU is held.
for held_ranks in ([], [0], [0, 1]):
    with device().held() if rank in held_ranks else contextlib.nullcontext():
        tensors = [to_device(arrays[rank]) for _ in range(3)]
        queued = [call(stage, tensor) for tensor in tensors]
        hvd.allgather_object("returned")
    for results in queued:
        assert len(results) == len(expected), results
        for result, answer in zip(results, expected):
            assert_array_equal(to_host(result), answer)

odd = np.ones(2 + rank, np.float32)
message = call(last_stage(lambda x: hvd.allreduce(x, name="odd"), odd), to_device(odd))
assert "allreduce 'odd': rank 0 has shape [2] but rank 1 has shape [3]" in message, message
print("the host never waited for a GPU")
