"""The models and data on which ``learning.py`` trains, in TensorFlow 1.15."""

import functools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Callable, Dict, NamedTuple, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from examples import task as examples

Examples = Tuple[np.ndarray, np.ndarray]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
CONTEXT, WIDTH, HEADS, BLOCKS, LETTERS = 32, 128, 4, 2, 128


@functools.lru_cache(maxsize=None)
def clothes() -> Tuple[Examples, Examples]:
    return examples.load(FASHION_MNIST)


@functools.lru_cache(maxsize=None)
def text() -> Tuple[Examples, Examples]:
    """Python's language reference, letter by letter. Every tenth page is held out."""
    paragraphs = dict.fromkeys(x for _, page in sorted(topics.items()) for x in page.split("\n\n"))
    letters = np.frombuffer("\n\n".join(paragraphs).encode("ascii", "replace"), np.uint8)
    pages = letters[: len(letters) // 2048 * 2048].reshape(-1, 2048).astype(np.int64)
    is_held_out = np.arange(len(pages)) % 10 == 0

    def windows(chosen: np.ndarray, stride: int) -> Examples:
        flat = chosen.ravel()
        rows = flat[np.arange(0, len(flat) - CONTEXT, stride)[:, None] + np.arange(CONTEXT + 1)]
        return rows[:, :-1], rows[:, 1:]

    return windows(pages[~is_held_out], 1), windows(pages[is_held_out], CONTEXT)


def dense(images: Any) -> Any:
    hidden = tf.layers.dense(tf.layers.dense(images, 768, tf.nn.relu), 768, tf.nn.relu)
    return tf.layers.dense(hidden, 10)


def convolutional(images: Any) -> Any:
    hidden = tf.reshape(images, [-1, 28, 28, 1])
    for filters in 32, 64:
        hidden = tf.layers.conv2d(hidden, filters, 3, 2, "same", activation=tf.nn.relu)
    return tf.layers.dense(tf.layers.dense(tf.layers.flatten(hidden), 128, tf.nn.relu), 10)


def transformer(letters: Any) -> Any:
    def normalized(x: Any) -> Any:
        return tf.math.l2_normalize(x, -1) * WIDTH**0.5

    def by_head(x: Any) -> Any:
        return tf.transpose(tf.reshape(x, [-1, CONTEXT, HEADS, WIDTH // HEADS]), [0, 2, 1, 3])

    project = functools.partial(tf.layers.dense, use_bias=False)
    places = tf.get_variable("places", [CONTEXT, WIDTH])
    x = tf.reshape(project(tf.one_hot(letters, LETTERS), WIDTH) + places, [-1, WIDTH])
    future = np.triu(np.full([CONTEXT, CONTEXT], -1e9, np.float32), 1)
    for _ in range(BLOCKS):
        query, key, value = map(by_head, tf.split(project(normalized(x), 3 * WIDTH), 3, 1))
        scores = tf.matmul(query, key, transpose_b=True) * (WIDTH // HEADS) ** -0.5 + future
        attended = tf.transpose(tf.nn.softmax(scores) @ value, [0, 2, 1, 3])
        x += project(tf.reshape(attended, [-1, WIDTH]), WIDTH)
        x += project(tf.nn.relu(project(normalized(x), 4 * WIDTH)), WIDTH)
    return tf.reshape(project(normalized(x), LETTERS), [-1, CONTEXT, LETTERS])


class Task(NamedTuple):
    data: Callable[[], Tuple[Examples, Examples]]
    network: Callable[[Any], Any]
    optimizer: Callable[[Any], Any]
    rate: float  # the highest, from which it falls along a cosine
    batch: int  # of each rank
    steps: int
    warmup_steps: int = 1


_momentum = functools.partial(tf.train.MomentumOptimizer, momentum=0.9)
TASKS: Dict[str, Task] = {
    "dense": Task(clothes, dense, _momentum, 0.05, 64, 1920),
    "convolutional": Task(clothes, convolutional, _momentum, 0.05, 64, 960),
    "transformer": Task(text, transformer, tf.train.AdamOptimizer, 0.003, 16, 2560, 64),
}
