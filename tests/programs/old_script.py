"""What real Horovod programs do, under Horovod's names."""

import importlib
import sys

import horovod
import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras.callbacks
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from horovod.common.exceptions import HorovodInternalError
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.elastic import ObjectState
from horovod.tensorflow.mpi_ops import _allreduce

tf.disable_eager_execution()
hvd.init()
weight = tf.get_variable("weight", initializer=[1.0 + hvd.rank()])
loss = hvd.allreduce(weight * (hvd.rank() + 1.0), compression=Compression.fp16)
(grad,) = tf.gradients(loss, [weight])
step = weight.assign_sub(hvd.allreduce(grad, average=False, device_dense=""))
saver = tf.train.Saver() if hvd.rank() == 0 else None
broadcast = hvd.broadcast_global_variables(0)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    if broadcast:
        session.run(broadcast)
    np.testing.assert_array_equal(session.run([step, _allreduce([1])]), [[-2], [2]])
    if saver:
        saver.save(session, f"{sys.argv[1]}/model")

assert horovod.__version__ == "0.28.1" and issubclass(HorovodInternalError, RuntimeError)
assert horovod.keras.rank() == horovod.tensorflow.keras.rank() == hvd.rank()
state = ObjectState(epoch=hvd.rank())  # the launcher is not elastic
assert hvd.elastic.run(lambda state: state.epoch)(state) == 0
for name in ("spark.keras", "mxnet", "tensorflow.data.compute_service"):
    with pytest.raises(ImportError, match="hvd_tf does not support"):
        importlib.import_module(f"horovod.{name}")
print("all is well")
