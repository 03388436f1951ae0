"""Training with Keras: hvdrun -np 2 python examples/keras_fit.py"""

import task
import tensorflow as tf

import hvd_tf.keras as hvd

arguments = task.parser().parse_args()
hvd.init()
gpus = tf.config.experimental.list_physical_devices("GPU")
if gpus:
    tf.config.experimental.set_visible_devices(gpus[hvd.local_rank()], "GPU")

(images, labels), test_set = task.load(arguments.data)
share = slice(hvd.rank(), len(labels) // hvd.size() * hvd.size(), hvd.size())  # equally many each
model = tf.keras.Sequential(
    [
        tf.keras.Input([images.shape[1]]),
        tf.keras.layers.Dense(128, activation="relu"),
        tf.keras.layers.Dense(10, activation="softmax"),
    ]
)
rate = 0.003 * hvd.size()
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.Adam(rate))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(
    images[share],
    labels[share],
    batch_size=32,
    epochs=max(1, arguments.steps * 32 // len(labels[share])),
    verbose=2 if hvd.rank() == 0 else 0,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=3),
    ],
)
if hvd.rank() == 0:
    print(f"test accuracy: {model.evaluate(*test_set, verbose=0)[1]:.4f}")
