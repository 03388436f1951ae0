"""Trains the click-through model in Keras 2. Usage: table_keras_steps.py hvd_tf|addons|merged

"addons" is tensorflow-recommenders-addons on Horovod. "merged" gives it one table for all features.
"""

import importlib
import sys
from typing import Any

import cases
import clicks
import numpy as np
import tensorflow as tf
from mpi4py import MPI

kind, keras = sys.argv[1], tf.keras
hvd: Any = importlib.import_module(
    "hvd_tf.keras" if kind == "hvd_tf" else "horovod.tensorflow.keras"
)
hvd.init()
if kind != "hvd_tf":
    from tensorflow_recommenders_addons import dynamic_embedding as addons


def table(name: str) -> Any:
    if kind == "hvd_tf":
        return hvd.ShardedEmbedding(clicks.ROWS, clicks.WIDTH, name=name)
    return addons.keras.layers.HvdAllToAllEmbedding(
        embedding_size=clicks.WIDTH,
        initializer=keras.initializers.RandomUniform(-0.05, 0.05),
        devices=["/CPU:0"],
        mpi_size=hvd.size(),
        init_capacity=clicks.ROWS // hvd.size(),
        name=name,
    )


ids = keras.Input([clicks.TABLES], clicks.BATCH, dtype=tf.int64)
if kind == "merged":
    vectors = table("all")(ids + np.arange(clicks.TABLES) * clicks.ROWS)
    vectors = tf.reshape(vectors, [-1, clicks.TABLES * clicks.WIDTH])
else:
    vectors = tf.concat([table(f"t{i}")(x) for i, x in enumerate(tf.unstack(ids, axis=1))], 1)
hidden = keras.layers.Dense(clicks.HIDDEN, "relu")(vectors)
model = keras.Model(ids, keras.layers.Dense(1)(hidden))
optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.Adagrad(clicks.RATE))
if kind != "hvd_tf":
    optimizer = addons.DynamicEmbeddingOptimizer(optimizer)
model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
data = iter(tf.data.Dataset.from_tensor_slices(clicks.batches(hvd.rank(), clicks.ROWS)).repeat())
train = model.make_train_function()
losses = [float(train(data)["loss"]) for _ in range(clicks.BATCHES)]  # which fills a hash table
cases.take_turns("step", lambda: train(data), MPI.COMM_WORLD)
cases.require(0 < float(train(data)["loss"]) < losses[0], "the loss")
