"""Whole tables in the files of Keras 3, and a refusal of those that Keras 2 would write in part."""

import functools
import os
import zlib
from typing import Any, Iterator, Optional, Sequence

import numpy as np

from hvd_tf._keras import table_updates
from hvd_tf._keras.compat import Keras, files
from hvd_tf._tensorflow.tables import parts, restoring, saving
from hvd_tf._tensorflow.tables.parts import Part, Source

_CHECKSUM = "hvd_tf_checksum"  # an attribute of a dataset, by which ranks compare their files


def enable(keras: Keras) -> None:
    files.before_saving(keras, functools.partial(_check_save, keras))
    files.before_old_hdf5(keras, functools.partial(_refuse_old_hdf5, keras))
    if keras.is_3:
        files.wrap_optimizer_files(keras, _save_optimizer, _load_optimizer)


def format_problem(keras: Keras, part: Part, path: Any, is_whole_model: bool) -> Optional[str]:
    if files.can_hold_chunks(keras, os.fspath(path), is_whole_model):
        return None
    return f"{part} cannot be saved to {os.fspath(path)!r}. {_advice(keras)}"


def _advice(keras: Keras) -> str:
    if keras.is_3:
        return "Use one file that ends in .weights.h5 or .keras."
    return "Save the weights only, in TensorFlow's format, to a path with no extension."


def _check_save(keras: Keras, model: Any, path: Any, is_whole_model: bool) -> None:
    """Now, since Keras empties an earlier file of that name before it comes to the table."""
    for part in parts.among(model.weights)[:1]:
        problem = format_problem(keras, part, path, is_whole_model)
        if problem:
            raise ValueError(problem)
        saving.check_open(part)


def _refuse_old_hdf5(keras: Keras, layer: Any) -> None:
    for part in parts.among(layer.weights):
        raise ValueError(f"{part} cannot go with the old HDF5 format. {_advice(keras)}")


def _save_optimizer(keras: Keras, usual: Any, optimizer: Any, store: Any) -> None:
    table_updates.add_slots(optimizer)
    has_parts = parts.among(optimizer.variables)
    save(optimizer.variables, store, keras) if has_parts else usual(optimizer, store)


def _load_optimizer(keras: Keras, usual: Any, optimizer: Any, store: Any) -> None:
    table_updates.add_slots(optimizer)
    if parts.among(optimizer.variables) and len(store.keys()) == len(optimizer.variables):
        return load(optimizer.variables, store, keras)
    usual(optimizer, store)


def save(variables: Sequence[Any], store: Any, keras: Keras) -> None:
    """As ``save_own_variables``."""
    for name, variable in ((str(i), each) for i, each in enumerate(variables)):
        part = parts.of(variable)
        if part is None:
            store[name] = variable.numpy()
            continue
        draft, blocks = f"unfinished {name}", part.blocks
        group = _group(store, keras, part, draft)
        dataset = group.create_dataset(draft, (blocks.rows, blocks.width), blocks.dtype.name)
        dataset.attrs[_CHECKSUM] = 0
        saving.read_whole(part, functools.partial(_write, dataset))
        group.move(draft, name)


def _write(dataset: Any, rows: range, values: np.ndarray) -> None:
    dataset[rows.start : rows.stop] = values
    dataset.attrs[_CHECKSUM] = zlib.crc32(values.tobytes(), int(dataset.attrs[_CHECKSUM]))


def _checksum(dataset: Any, part: Part) -> str:
    """Of all rows, since an older file may differ in any. One process's file has none yet."""
    if _CHECKSUM in dataset.attrs:
        return str(dataset.attrs[_CHECKSUM])
    chunks = [rows for rank in range(part.blocks.ranks) for rows in part.blocks.chunks_of(rank)]
    return str([zlib.crc32(values.tobytes()) for values in _read(dataset, chunks)])


def _group(store: Any, keras: Keras, part: Part, free_name: Optional[str] = None) -> Any:
    group = files.group_of(store, keras, free_name)
    if group is None:
        raise ValueError(f"{part} cannot go with this kind of file. {_advice(keras)}")
    return group


def load(variables: Sequence[Any], store: Any, keras: Keras) -> None:
    """As ``load_own_variables``."""
    for name, variable in ((str(i), each) for i, each in enumerate(variables)):
        part = parts.of(variable)
        if part is None:
            variable.assign(store[name])
            continue
        dataset = files.dataset_of(_group(store, keras, part), name, keras)
        wanted = part.blocks.rows, part.blocks.width
        if dataset.shape != wanted:
            raise ValueError(f"{part} has shape {wanted}, but the file has {dataset.shape}.")
        path, digest = dataset.file.filename, _checksum(dataset, part)
        restoring.load(part, Source(path, digest, functools.partial(_read, dataset)))
        again = functools.partial(_read_again, os.path.abspath(path), dataset.name)
        part.source = Source(path, digest, again if path.endswith(".weights.h5") else None)


def _read(dataset: Any, chunks: Sequence[range]) -> Iterator[np.ndarray]:
    return (dataset[rows.start : rows.stop] for rows in chunks)


def _read_again(path: str, name: str, chunks: Sequence[range]) -> Iterator[np.ndarray]:
    import h5py  # which Keras has imported

    with h5py.File(path, "r") as file:
        yield from _read(file[name], chunks)
