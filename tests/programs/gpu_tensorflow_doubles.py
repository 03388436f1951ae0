"""A CUDA build of TensorFlow over the doubles, with two GPUs. Of its own ops, only copies run."""

import numpy as np
import tensorflow as tf
from harness import reference
from harness.device import counters

import hvd_tf as hvd

v1 = tf.compat.v1


def run_on_gpu(fetches, feeds):
    config = hvd.session_config()
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
    with v1.Session(config=config) as session:
        values = session.run(fetches, feeds, options, metadata)
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    assert {node.device.split(":")[-2] for node in nodes if "key" in node.attr} == {"GPU"}
    return values


def check_dtype(dtype):
    arrays = [reference.values(0, rank, (3, 100_000), dtype) for rank in range(2)]
    op = reference.reductions_for(dtype)[1]
    other = 1 - hvd.rank()
    total = reference.reduced(arrays, op)
    swapped = np.vstack([np.split(array, [1])[hvd.rank()] for array in arrays])
    with tf.Graph().as_default():
        with tf.device("/cpu:0"):
            fed = v1.placeholder(dtype)
        token = hvd.send(fed, other)
        if token.op.type == "Cast":  # TensorFlow's kernel for that cannot run
            (token,) = token.op.inputs
        cases = [
            (hvd.allreduce(fed, op=op), total),
            (hvd.allgather(hvd.broadcast(fed, 1)), np.vstack([arrays[1]] * 2)),
            (hvd.alltoall(fed, [1, 2])[0], swapped),
            (token, np.zeros((), "float32")),
            (hvd.recv([None, 100_000], dtype, other), arrays[other]),
        ]
        if dtype != "bool":
            cases.append((hvd.reducescatter(fed, op=op), np.split(total, [2])[hvd.rank()]))
        if dtype == "float32":
            mean = hvd.allreduce(fed, compression=hvd.Compression.fp16)
            cases.append((mean, total / 2))
        values = run_on_gpu([output for output, _ in cases], {fed: arrays[hvd.rank()]})
    for value, (_, expected) in zip(values, cases):
        reference.assert_matches(value, expected)


hvd.init()
dtypes = [name for name in reference.DTYPES if name != "bfloat16"]
for dtype in dtypes:
    check_dtype(dtype)
moved = counters()
assert moved["nccl_calls"] and moved["launches"], moved
assert moved["devices_used"] == 1 << hvd.rank(), moved
print(f"TensorFlow {tf.__version__} on GPU {hvd.rank()}: {len(dtypes)} dtypes are right")
