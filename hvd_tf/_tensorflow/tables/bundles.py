"""Reads and writes blocks of rows in TensorFlow's checkpoints, with no more than that in memory."""

import hashlib
import os
import secrets
from typing import Any, Callable, Iterator, List, Sequence, Tuple

import numpy as np

from hvd_tf._core import heap
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.tables.blocks import CHUNK_BYTES, Blocks
from hvd_tf._tensorflow.tables.parts import Source


def _run(build: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Outside the script's graph, which may be finalized."""
    if tf.executing_eagerly():
        with tf.device("/cpu:0"):
            result = build(*arrays)
        return None if result is None else result.numpy()
    config = v1.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        inputs = [v1.placeholder(each.dtype) for each in arrays]
        return session.run(build(*inputs), dict(zip(inputs, arrays)))


def restore_op(prefix: Any, name: str, blocks: Blocks, rows: range) -> Any:
    (values,) = tf.raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=[name],
        shape_and_slices=[blocks.slice_spec(rows)],
        dtypes=[blocks.dtype],
    )
    values.set_shape([len(rows), blocks.width])
    return values


def source(prefix: str, name: str, blocks: Blocks) -> Source:
    def read(chunks: Sequence[range]) -> Iterator[np.ndarray]:
        # TensorFlow reads all of each stored slice that it touches. Ours have a file each.
        is_chunked = len(tf.io.gfile.glob(f"{prefix}.data-*")) >= len(chunks)
        whole = range(chunks[0].start, chunks[-1].stop)
        for rows, group in [(x, [x]) for x in chunks] if is_chunked else [(whole, chunks)]:
            values = _run(lambda rows=rows: restore_op(prefix, name, blocks, rows))
            for each in group:
                yield values[each.start - rows.start : each.stop - rows.start]

    try:
        # The index has a checksum of every slice.
        with tf.io.gfile.GFile(f"{prefix}.index", "rb") as index:
            return Source(prefix, name + hashlib.sha256(index.read()).hexdigest(), read)
    except tf.errors.NotFoundError:
        return Source(prefix, name + os.path.basename(prefix), None)


class Draft:
    """A checkpoint that gets its name only when it is complete."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._folder = prefix, f"{prefix}_temp_{secrets.token_hex(8)}"
        self.rest = os.path.join(self._folder, "rest")  # the prefix for all that is no table
        self._written = [self.rest]
        self._waiting: List[Tuple[str, str, np.ndarray]] = []

    def __enter__(self) -> "Draft":
        tf.io.gfile.makedirs(self._folder)
        return self

    def add(self, name: str, blocks: Blocks, rows: range, values: np.ndarray) -> None:
        self._waiting.append((name, blocks.slice_spec(rows), values))
        if sum(each.nbytes for _, _, each in self._waiting) >= 8 * CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            names, specs, arrays = map(list, zip(*self._waiting))
            self._written.append(os.path.join(self._folder, str(len(self._written))))
            where = dict(prefix=self._written[-1], tensor_names=names, shape_and_slices=specs)
            _run(lambda *tensors: tf.raw_ops.SaveV2(tensors=tensors, **where), *arrays)
            self._waiting = []
            heap.return_freed_memory()

    def __exit__(self, error: Any, *_: Any) -> None:
        try:
            if error is None:
                self._flush()
                where = dict(checkpoint_prefixes=self._written, destination_prefix=self._prefix)
                _run(lambda: tf.raw_ops.MergeV2Checkpoints(delete_old_dirs=False, **where))
        finally:
            tf.io.gfile.rmtree(self._folder)
