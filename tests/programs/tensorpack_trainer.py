"""Trains on the digits with tensorpack's own HorovodTrainer."""

import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
import tensorpack as tp
from sklearn.datasets import load_digits

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)


class Model(tp.ModelDesc):
    def inputs(self):
        return [tf.TensorSpec([None, 64], tf.float32, "x"), tf.TensorSpec([None], tf.int64, "y")]

    def build_graph(self, x, y):
        return tf.losses.sparse_softmax_cross_entropy(y, tp.FullyConnected("fc", x, 10))

    def optimizer(self):
        return tf.train.AdamOptimizer(0.03)


class Check(tp.Callback):
    _chief_only = False

    def _after_train(self):
        kernel, bias = self.trainer.sess.run(["fc/W:0", "fc/b:0"])
        assert ((images @ kernel + bias).argmax(1) == labels).mean() > 0.93
        assert np.array_equal(*hvd.allgather_object(kernel))
        print("all is well")


trainer = tp.HorovodTrainer()
if trainer.is_chief:
    tp.logger.set_logger_dir(sys.argv[1], "k")
# Each rank sees five of the digits, so only a shared model can know all ten.
mine = [[x, y] for x, y in zip(images, labels) if y % 2 == hvd.rank()]
data = tp.BatchData(tp.DataFromList(mine), 32)
config = tp.TrainConfig(
    data,
    model=Model(),
    callbacks=[Check(), tp.ModelSaver(checkpoint_dir=sys.argv[1])],
    steps_per_epoch=150,
    max_epoch=2,
)
tp.launch_train_with_config(config, trainer)
