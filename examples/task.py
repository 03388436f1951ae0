"""The data and the model that the examples share."""

import argparse
import gzip
from pathlib import Path
from typing import Iterator, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

Examples = Tuple[np.ndarray, np.ndarray]


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser()
    result.add_argument("--data", type=Path, help="an MNIST-format folder; default: 8x8 digits")
    result.add_argument("--steps", type=int, default=1000)
    return result


def load(folder: Optional[Path]) -> Tuple[Examples, Examples]:
    """The training set and the test set, each as images and labels."""
    if folder is not None:
        return _read_set(folder, "train"), _read_set(folder, "t10k")
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = (digits.data / 16).astype(np.float32), digits.target
    is_test = np.arange(len(labels)) % 5 == 0
    return (images[~is_test], labels[~is_test]), (images[is_test], labels[is_test])


def _read_set(folder: Path, prefix: str) -> Examples:
    labels = _read(folder, f"{prefix}-labels")[8:].astype(np.int64)
    images = _read(folder, f"{prefix}-images")[16:].reshape(len(labels), -1)
    return images.astype(np.float32) / 255, labels


def _read(folder: Path, name: str) -> np.ndarray:
    for path in sorted(folder.glob(f"{name}*")):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return np.frombuffer(file.read(), np.uint8)
    raise SystemExit(f"{folder} is not an MNIST-format folder: it has no {name}* file.")


def batches(examples: Examples, rank: int, size: int, seed: int = 0) -> Iterator[Examples]:
    """Endless random batches from this rank's share of the examples."""
    images, labels = (array[rank::size] for array in examples)
    random = np.random.RandomState([seed, rank])
    while True:
        chosen = random.randint(len(labels), size=32)
        yield images[chosen], labels[chosen]


def network(images: tf.Tensor) -> tf.Tensor:
    """The logits of a small dense network."""
    return _dense(tf.nn.relu(_dense(images, 128, "hidden")), 10, "logits")


def model(images: tf.Tensor, labels: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
    """The network's loss, and whether it gets each example right."""
    logits = network(images)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_mean(loss), tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32)


def _dense(inputs: tf.Tensor, units: int, name: str) -> tf.Tensor:
    kernel = tf.get_variable(f"{name}/kernel", [inputs.shape[1], units])
    bias = tf.get_variable(f"{name}/bias", [units], initializer=tf.zeros_initializer())
    return inputs @ kernel + bias
