"""Gives the root's latest checkpoint to the ranks whose disk does not show it.

A copy goes to a temporary folder of the rank's own. The rank's ``model_dir`` is never written: it
may be the root's after all, on a network disk that lags.
"""

import functools
import hashlib
import os
import tempfile
from typing import Dict, NamedTuple, Optional

from hvd_tf._core import job, objects
from hvd_tf._tensorflow.compat import tf, v1

_CHUNK_BYTES = 64 << 20
_NAME = "<checkpoint for the other ranks>"

_readable: Dict[str, str] = {}  # by model_dir: the folder that has the root's checkpoint


class _Checkpoint(NamedTuple):
    name: str
    sizes: Dict[str, int]  # of its files, by their names
    digest: str  # of its index, which holds a checksum of every tensor


def folder_for(model_dir: str) -> str:
    return _readable.get(model_dir, model_dir)


def is_shared(model_dir: str) -> bool:
    """Whether ``share`` has run for this folder."""
    return model_dir in _readable


@functools.lru_cache(maxsize=None)
def private_folder(model_dir: str) -> "tempfile.TemporaryDirectory[str]":
    """It lasts until the process ends."""
    return tempfile.TemporaryDirectory(prefix="hvd_tf-model-")


def share(model_dir: str, root: int) -> None:
    """A collective. Afterwards every rank's ``folder_for`` has the root's latest checkpoint."""
    is_root = job.rank() == root
    wanted = objects.broadcast_object(_latest(model_dir) if is_root else None, root, name=_NAME)
    folder = model_dir
    if not is_root and _seen_in(folder) != wanted:
        folder = private_folder(model_dir).name
    lacks = folder != model_dir and _seen_in(folder) != wanted
    if lacks:
        for name in os.listdir(folder):
            if os.path.isfile(os.path.join(folder, name)):
                os.remove(os.path.join(folder, name))
    # This also holds the root back from its next save until every rank has looked.
    if any(objects.allgather_object(lacks, name=_NAME)) and wanted:
        source = os.path.dirname(tf.train.latest_checkpoint(model_dir)) if is_root else None
        for name, size in wanted.sizes.items():
            _copy(name, size, source, folder if lacks else None, root)
        if lacks:
            with open(os.path.join(folder, "checkpoint"), "w") as file:
                path = os.path.join(folder, wanted.name)
                file.write(str(v1.train.generate_checkpoint_state_proto(folder, path)))
    _readable[model_dir] = folder


def _latest(folder: str) -> Optional[_Checkpoint]:
    path = tf.train.latest_checkpoint(folder)
    if not path:
        return None
    folder, name = os.path.split(path)
    files = [x for x in tf.io.gfile.listdir(folder) if x == name or x.startswith(f"{name}.")]
    sizes = {x: tf.io.gfile.stat(os.path.join(folder, x)).length for x in sorted(files)}
    with tf.io.gfile.GFile(path if name in sizes else f"{path}.index", "rb") as index:
        return _Checkpoint(name, sizes, hashlib.sha256(index.read()).hexdigest())


def _seen_in(folder: str) -> Optional[_Checkpoint]:
    try:
        return _latest(folder)
    except tf.errors.NotFoundError:  # a network disk may list a file before it can be opened
        return _Checkpoint("", {}, "")


def _copy(name: str, size: int, source: Optional[str], target: Optional[str], root: int) -> None:
    """Only the root has a source folder, and only the ranks that lack the file a target."""
    with open(os.path.join(target, name) if target else os.devnull, "wb") as copy:
        for start in range(0, size, _CHUNK_BYTES):
            chunk = None
            if source is not None:
                with tf.io.gfile.GFile(os.path.join(source, name), "rb") as file:
                    file.seek(start)
                    chunk = file.read(_CHUNK_BYTES)
            copy.write(objects.broadcast_object(chunk, root, name=_NAME))
