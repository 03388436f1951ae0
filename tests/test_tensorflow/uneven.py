"""A logistic model on uneven shares, and what one process makes of the same batches."""

import numpy as np
import tensorflow as tf
from harness.graphs import v1

import hvd_tf as hvd

RATE = 0.5


def batch(rank, step):
    x = np.random.RandomState([rank, step]).randn(4, 3)
    return x, (x.sum(1) + x[:, 0] ** 2 > 0.5).astype(np.float64)


def dataset(batches):
    shapes = ([None, 3], [None])
    return tf.data.Dataset.from_generator(lambda: iter(batches), (tf.float64, tf.float64), shapes)


def share(counts):
    return dataset([batch(hvd.rank(), step) for step in range(counts[hvd.rank()])])


def forward(x, y):
    """Returns the probabilities and the loss."""
    logits = tf.linalg.matvec(
        x, v1.get_variable("weight", initializer=np.full(3, 1.0 * hvd.rank()))
    )
    losses = y is not None and tf.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=logits)
    return tf.sigmoid(logits), y is not None and tf.reduce_mean(losses)


def train_op(x, loss):
    """It also keeps a moving mean, as batch normalization does, and a text."""
    moving = v1.get_variable("moving", initializer=np.zeros(3), trainable=False)
    text = v1.get_variable("text", initializer="", trainable=False)
    optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(RATE, 0.5))
    with tf.control_dependencies([x]):
        updates = [moving.assign((moving + tf.reduce_mean(x, 0)) / 2), text.assign(text + "x")]
    return tf.group(updates, optimizer.minimize(loss, v1.train.get_or_create_global_step()))


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def trained(counts, root=0, start=None):
    """The variables after these numbers of batches, by their names in a checkpoint."""
    state = {"weight": np.full(3, 1.0 * root), "weight/Momentum": 0, "moving": 0, "global_step": 0}
    state.update(start or {"text": b""})
    longest = root if counts[root] == max(counts) else int(np.argmax(counts))
    for step in range(max(counts)):
        batches = [batch(rank, step) for rank, count in enumerate(counts) if step < count]
        gradient = sum(x.T @ (sigmoid(x @ state["weight"]) - y) / len(y) for x, y in batches)
        state["weight/Momentum"] = 0.5 * state["weight/Momentum"] + gradient / len(counts)
        state["weight"] = state["weight"] - RATE * state["weight/Momentum"]
        state["moving"] = (state["moving"] + batch(longest, step)[0].mean(0)) / 2
        state["global_step"] += 1
        state["text"] += b"x"
    return state


def assert_saved(folder, expected):
    reader = tf.train.load_checkpoint(str(folder))
    for name, value in expected.items():
        if name == "text":
            assert reader.get_tensor(name) == value
        else:
            np.testing.assert_allclose(reader.get_tensor(name), value, err_msg=name)
