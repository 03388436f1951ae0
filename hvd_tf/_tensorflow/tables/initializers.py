"""Makes one block of a table's initial value, as a rule without making the rest."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.tables import bundles
from hvd_tf._tensorflow.tables.blocks import Blocks

_FRAMEWORKS = ("tensorflow", "tensorflow_core", "keras", "tf_keras")
_RANDOM = {"RandomUniform", "RandomNormal", "TruncatedNormal", "VarianceScaling"}


class FromCheckpoint(NamedTuple):
    """An initializer that reads a tensor of a checkpoint, or of the latest one in a folder."""

    path: str
    name: str

    def read(self, blocks: Blocks, rows: range) -> Any:
        prefix = tf.train.latest_checkpoint(self.path) if tf.io.gfile.isdir(self.path) else None
        return bundles.restore_op(prefix or self.path, self.name, blocks, rows)


def whole(initializer: Any, rows: int, width: int, dtype: Any) -> Any:
    """``initializer`` is a function of a shape and a dtype, or the value itself."""
    if isinstance(initializer, FromCheckpoint):
        return initializer.read(Blocks("", rows, width, tf.as_dtype(dtype), 1, 0), range(rows))
    value = initializer((rows, width), dtype=dtype) if callable(initializer) else initializer
    value = tf.convert_to_tensor(value)
    _check_shape(value.shape, rows, width)
    return tf.cast(value, dtype)


def block(initializer: Any, blocks: Blocks, rows: range) -> Any:
    """An initializer that is not TensorFlow's or Keras' own gets the whole table's shape."""
    if isinstance(initializer, FromCheckpoint):
        return initializer.read(blocks, rows)
    shape, dtype, kind = (len(rows), blocks.width), blocks.dtype, type(initializer)
    is_known = callable(initializer) and kind.__module__.partition(".")[0] in _FRAMEWORKS
    names = {each.__name__ for each in kind.__mro__} if is_known else set()
    if names & _RANDOM:
        value = _reseeded(initializer, blocks, rows)(shape, dtype=dtype)
        if "VarianceScaling" in names:
            value *= math.sqrt(_fan(initializer, *shape) / _fan(initializer, blocks.rows, shape[1]))
        return value
    if names & {"Zeros", "Ones"} or ("Constant" in names and np.ndim(initializer.value) == 0):
        return initializer(shape, dtype=dtype)
    if "Constant" in names and np.shape(initializer.value) == (blocks.rows, blocks.width):
        initializer = initializer.value
    if isinstance(initializer, (np.ndarray, list)):
        _check_shape(np.shape(initializer), blocks.rows, blocks.width)
        return tf.constant(np.asarray(initializer[rows.start : rows.stop], dtype.as_numpy_dtype))
    # A slice would keep the whole tensor's memory.
    value = whole(initializer, blocks.rows, blocks.width, dtype)
    return tf.gather(value, tf.range(rows.start, rows.stop, dtype=tf.int64))


def _check_shape(shape: Any, rows: int, width: int) -> None:
    if not tf.TensorShape(shape).is_compatible_with([rows, width]):
        raise ValueError(f"The table has shape {[rows, width]}, but its initial value has {shape}.")


def _reseeded(initializer: Any, blocks: Blocks, rows: range) -> Any:
    """Ranks with one seed would all draw the same block."""
    seed = initializer.seed
    if not isinstance(seed, (int, np.integer)):
        seed = v1.get_seed(None)[0]
        if seed is None:
            return initializer
        seed = f"{seed} {blocks.number}"
    own = zlib.crc32(f"{seed} {rows.start}".encode()) >> 1
    return type(initializer).from_config({**initializer.get_config(), "seed": own})


def _fan(initializer: Any, rows: int, width: int) -> float:
    return {"fan_in": rows, "fan_out": width, "fan_avg": (rows + width) / 2}[initializer.mode]
