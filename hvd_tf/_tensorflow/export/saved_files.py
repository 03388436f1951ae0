"""``python -m hvd_tf strip``: reads, checks and writes the files that hold graphs."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import message, text_format

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.export.strip import rewrite

_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def strip(source: Path, target: Path) -> int:
    """Returns how many ops it replaced. The target appears whole or not at all."""
    if source.name in _MODEL_FILES:
        source = source.parent
    if source.resolve() in (target.resolve(), *target.resolve().parents):
        raise ValueError(f"{target} is the input or lies inside it. Name another place.")
    if target.exists() and (source.is_dir() or target.is_dir()) and not _is_empty_folder(target):
        raise ValueError(f"{target} exists already.")
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute().parent) as folder:
        draft = Path(folder, target.name or "draft")
        count = _strip_model(source, draft) if source.is_dir() else _strip_graph(source, draft)
        draft.replace(target)
    return count


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _strip_graph(source: Path, target: Path) -> int:
    is_meta = source.suffix.lower() == ".meta"
    graph = _read(source, v1.MetaGraphDef() if is_meta else v1.GraphDef())
    _check(source, graph.graph_def if is_meta else graph)
    count = rewrite(graph)
    _write(target, graph)
    return count


def _strip_model(source: Path, target: Path) -> int:
    names = [name for name in _MODEL_FILES if (source / name).exists()]
    if not names:
        raise ValueError(f"{source} is not a SavedModel: it has no {_MODEL_FILES[0]}.")
    model = _read(source / names[0], compat.SavedModel())
    for graph in [each.graph_def for each in model.meta_graphs] or [v1.GraphDef()]:
        _check(source / names[0], graph)
    _check_variables(source / "variables")
    count = sum(map(rewrite, model.meta_graphs))
    # The fingerprint is left out, since it describes the graph before the change.
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("fingerprint.pb", *names))
    _write(target / names[0], model)
    return count


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == ".pbtxt"


def _read(path: Path, proto: Any) -> Any:
    try:
        if _is_text(path):
            text_format.Parse(path.read_text("utf-8-sig"), proto)
        else:
            proto.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError, UnicodeError) as error:
        kind = type(proto).__name__
        raise ValueError(f"{path} is damaged, or is not a {kind}: {error!s:.200}") from error
    return proto


def _write(path: Path, proto: Any) -> None:
    path.write_bytes(
        text_format.MessageToString(proto).encode() if _is_text(path) else proto.SerializeToString()
    )


def _check(path: Path, graph: Any) -> None:
    """Refuses a truncated or foreign file, which protobuf often parses without complaint."""
    names = {node.name for node in graph.node if node.op}
    if not names:
        raise ValueError(f"{path} is damaged, or holds no graph.")
    for node in graph.node:
        for name in node.input:
            if name.lstrip("^").partition(":")[0] not in names:
                raise ValueError(
                    f"{path} is damaged: {node.name!r} needs {name!r}, which it lacks."
                )


def _check_variables(folder: Path) -> None:
    if not folder.is_dir() or _is_empty_folder(folder):
        return
    try:
        reader = tf.train.load_checkpoint(str(folder / "variables"))
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if dtype != tf.variant:
                reader.get_tensor(name)  # compares its checksum
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"{folder} is damaged: {error}") from error
