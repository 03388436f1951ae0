"""The private parts of variables that are slices of a larger one, and of their savers."""

import abc
import functools
import importlib
import os
import threading
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from tensorflow.python.client.session import SessionInterface
from tensorflow.python.training import warm_starting_util
from tensorflow.python.training.saving import saveable_object, saveable_object_util

from hvd_tf._tensorflow.compat import backing, graph_of, runs, tf, v1
from hvd_tf._tensorflow.compat.estimator import wrap

_VALUE = "VARIABLE_VALUE"
_SAVED_PARTS = "_hvd_tf_saved_parts"
_REMAPPED = "_hvd_tf_is_remapped"


def declare(variable: Any, name: str, whole_shape: Sequence[int], first_row: int) -> None:
    info = tf.Variable.SaveSliceInfo(name, whole_shape, [first_row, 0], variable.shape.as_list())
    variable._set_save_slice_info(info)


def whole_name(variable: Any) -> Optional[str]:
    """None unless the variable is a slice."""
    info = getattr(variable, "_save_slice_info", None)
    return info.full_name if info else None


def _initializer(variable: Any) -> Any:
    op = variable.initializer  # after init_from_checkpoint, it may be the op's output
    return op.op if tf.is_tensor(op) else op


def warm_start_of(variable: Any) -> Tuple[str, str]:
    """The checkpoint that initializes a graph's variable, and the name in it, or empty texts."""
    op = _initializer(variable).inputs[1].op
    while op.type == "Identity":
        op = op.inputs[0].op
    if op.type != "RestoreV2":
        return "", ""
    prefix, names = map(tf.get_static_value, op.inputs[:2])
    if prefix is None:
        return "", ""
    # A constant text is bytes or an array of no dimensions, depending on how it was made.
    return tf.compat.as_str(np.asarray(prefix).item()), tf.compat.as_str(names[0])


def is_remapped(variable: Any) -> bool:
    """Whether a warm start with a ``VocabInfo`` initializes a graph's variable."""
    return _REMAPPED in vars(variable)


def initialize_without_constant(variable: Any) -> None:
    """A session keeps each constant for ever, and makes one of a fill whose shape it knows."""
    assign = _initializer(variable)
    op = assign.inputs[1].op
    proto = op.get_attr("value") if op.type == "Const" else None
    values = [*proto.float_val, *proto.double_val] if proto else []
    if op.type == "Fill" or len(values) == 1:
        value = op.inputs[1] if op.type == "Fill" else tf.constant(values[0], op.outputs[0].dtype)
        zero = tf.random.uniform([], 0, 1, tf.int64)
        filled = tf.fill(zero + variable.shape.as_list(), value)
        filled.set_shape(variable.shape)
        assign._update_input(1, filled)


class Row(NamedTuple):
    slice_spec: str
    dtype: Any
    read: Callable[[], Any]


class Format(abc.ABC):
    """How the variables of ``take_over_saving`` get into checkpoints."""

    @abc.abstractmethod
    def is_part(self, variable: Any) -> bool:
        """Whether it is such a variable."""

    @abc.abstractmethod
    def refusal(self, variable: Any) -> Exception:
        """For a SavedModel, and any other save that we cannot follow."""

    @abc.abstractmethod
    def first_row(self, variable: Any) -> Row:
        """What TensorFlow itself saves and restores."""

    @abc.abstractmethod
    def restore(self, variable: Any, prefix: Any, name: str) -> Any:
        """In a graph, ``prefix`` is a tensor and the result an op."""

    @abc.abstractmethod
    def check_save(self, variable: Any) -> None:
        """Comes before anything is written."""

    @abc.abstractmethod
    def save(self, prefix: str, save_rest: Callable[[str], Dict[str, Any]]) -> None:
        """``save_rest`` has TensorFlow save to a prefix, and returns the parts by their names."""


class _Current(threading.local):
    saved: Optional[Dict[str, Any]] = None  # the parts of the object-based save that is under way
    restored: Optional[str] = None  # the prefix of such a restore


_format: Format
_current = _Current()


class _Saveable(saveable_object.SaveableObject):
    def __init__(self, variable: Any, name: str, is_object_based: bool) -> None:
        row = _format.first_row(variable)

        def read() -> Any:
            if is_object_based and _current.saved is not None:
                _current.saved[name] = variable
            elif is_object_based and _current.restored is None:
                raise _format.refusal(variable)
            return row.read()

        spec = saveable_object.SaveSpec(
            read, row.slice_spec, name, row.dtype, backing(variable).device
        )
        super().__init__(variable, [spec], name)

    def restore(self, restored_tensors: List[Any], restored_shapes: Any) -> Any:
        if graph_of(self.op) is not None:
            # One part after another, or a session might read them all before it assigns any.
            reader = restored_tensors[0].op
            latest = runs.attachments(reader.graph).setdefault(_Saveable, {})
            with tf.control_dependencies([latest.get(reader, reader)]):
                latest[reader] = _format.restore(self.op, reader.inputs[0], self.name)
            return latest[reader]
        if _current.restored is None:
            raise _format.refusal(self.op)
        return _format.restore(self.op, _current.restored, self.name)


def _refuse(variable: Any, *args: Any, **kwargs: Any) -> None:
    raise _format.refusal(variable)


@functools.lru_cache(maxsize=None)
def _subclass(base: Any) -> Any:
    """TensorFlow asks the most derived class that has one of the two ways to save."""
    refused = ["_map_resources", "_export_to_saved_model_graph", "_copy_trackable_to_cpu"]
    # In 2.10 only Trackable has the newer way, and any override of it would be chosen.
    if sum("_serialize_to_tensors" in vars(each) for each in base.__mro__) > 1:
        refused.append("_serialize_to_tensors")
    common = {"__module__": base.__module__, "__slots__": ()}
    refusing = type(base)(base.__name__, (base,), {**common, **dict.fromkeys(refused, _refuse)})

    def saveables(variable: Any) -> Dict[str, Any]:
        return {_VALUE: lambda name="": _Saveable(variable, name, is_object_based=True)}

    members = {**common, "_gather_saveables_for_checkpoint": saveables}
    return type(base)(base.__name__, (refusing,), members)


def take_over_saving(variable: Any) -> None:
    object.__setattr__(variable, "__class__", _subclass(variable.__class__))


def intercept(given: Format) -> None:
    """Changes TensorFlow's savers, but only for checkpoints that hold such variables."""
    global _format
    _format = given
    module = importlib.import_module(tf.train.Checkpoint.__module__)
    wrap(saveable_object_util, "saveable_objects_for_op", _saveables_by_name)
    wrap(v1.train.Saver, "save", _save_by_name)
    wrap(module.TrackableSaver, "save", _save_objects)
    wrap(module._CheckpointRestoreCoordinator, "restore_saveables", _restore_objects)
    wrap(warm_starting_util, "_get_var_info", _as_slices)
    wrap(warm_starting_util, "_warm_start_var_with_vocab", _remap)


def _lone_part(entry: Any) -> Any:
    """A ``Saver`` has a slice in a list, unless the script has named it."""
    variable = entry[0] if isinstance(entry, (list, tuple)) and len(entry) == 1 else entry
    return variable if isinstance(variable, tf.Variable) and _format.is_part(variable) else None


def _as_slices(original: Any, entry: Any, *args: Any, **kwargs: Any) -> Tuple[str, Any]:
    """A warm start takes a list of one slice for a whole variable."""
    name, variable = original(entry, *args, **kwargs)
    return name, variable if _lone_part(entry) is None else [_lone_part(entry)]


def _remap(original: Any, entry: Any, *args: Any, **kwargs: Any) -> None:
    variable = _lone_part(entry)
    if variable is not None:
        if kwargs.get("axis"):
            raise ValueError(f"The vocabulary of {whole_name(variable)!r} must have axis=0.")
        vars(variable)[_REMAPPED] = True
    original(entry, *args, **kwargs)


def _saveables_by_name(original: Any, op: Any, name: str) -> Iterator[Any]:
    variable = _lone_part(op)
    return original(op, name) if variable is None else iter([_Saveable(variable, name, False)])


class _SavingSession(SessionInterface):
    """``Saver.save`` runs its op through this, and only then lists the checkpoint as the latest."""

    def __init__(self, session: Any, saver: Any, named: Dict[str, Any]) -> None:
        self._session, self._saver_def, self._named = session, saver.saver_def, named

    @property
    def graph(self) -> Any:
        return self._session.graph

    def run(self, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(fetches, str) and fetches == self._saver_def.save_tensor_name):
            return self._session.run(fetches, feed_dict, *args, **kwargs)
        ((tensor, prefix),) = feed_dict.items()

        def save_rest(other: str) -> Dict[str, Any]:
            self._session.run(fetches, {tensor: other})
            return self._named

        _format.save(tf.compat.as_str(prefix), save_rest)
        return prefix


def _save_by_name(original: Any, saver: Any, sess: Any, *args: Any, **kwargs: Any) -> Any:
    listed = saver._var_list or []
    if not isinstance(listed, dict):
        variables = [x for x in listed if _lone_part(x) is not None]
        listed = {whole_name(x) or x.name: x for x in variables}
    named = {name: _lone_part(x) for name, x in listed.items() if _lone_part(x) is not None}
    for variable in named.values():
        if tf.executing_eagerly() or saver._write_version != v1.train.SaverDef.V2:
            raise _format.refusal(variable)
        _format.check_save(variable)
    return original(saver, _SavingSession(sess, saver, named) if named else sess, *args, **kwargs)


def _save_objects(
    original: Any, saver: Any, file_prefix: Any, checkpoint_number: Any = None, **kwargs: Any
) -> Any:
    objects = saver._graph_view._breadth_first_traversal()[0]
    variable = next((x for x in objects if _is_taken_over(x)), None)
    if variable is None:
        return original(saver, file_prefix, checkpoint_number, **kwargs)
    is_traced = not tf.executing_eagerly() and v1.get_default_graph().building_function
    is_saved_model = type(saver._graph_view).__name__ == "_AugmentedGraphView"
    if is_traced or is_saved_model or tf.is_tensor(file_prefix):
        raise _format.refusal(variable)
    _format.check_save(variable)
    # A graph's saver builds its ops once, so it remembers the parts.
    known = {} if tf.executing_eagerly() else vars(saver).setdefault(_SAVED_PARTS, {})

    def save_rest(other: str) -> Dict[str, Any]:
        _current.saved = known
        try:
            original(saver, other, **kwargs)
        finally:
            _current.saved = None
        return known

    prefix = os.fspath(file_prefix) + (f"-{checkpoint_number}" if checkpoint_number else "")
    _format.save(prefix, save_rest)
    return tf.constant(prefix) if tf.executing_eagerly() else tf.compat.as_bytes(prefix)


def _is_taken_over(value: Any) -> bool:
    return getattr(type(value), "_map_resources", None) is _refuse


def _restore_objects(original: Any, coordinator: Any, *args: Any, **kwargs: Any) -> Any:
    before, _current.restored = _current.restored, coordinator.save_path_string
    try:
        return original(coordinator, *args, **kwargs)
    finally:
        _current.restored = before
