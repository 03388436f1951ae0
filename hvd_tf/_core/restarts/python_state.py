"""Lists the values that a script keeps in Python, however deep, so that two attempts can compare.

Everything that the given variables lead to is listed, except what this file names as harmless.
"""

import collections
import functools
import itertools
import os
import sys
import sysconfig
import time
import types
import warnings
import zlib
from typing import Any, Collection, Deque, Dict, Iterable, List, NamedTuple, Optional, Set, Tuple

import numpy as np

from hvd_tf._core.restarts import source

Key = Tuple[str, ...]  # a scope, a variable, and the way from there
Members = Iterable[Tuple[Any, Any]]

# Their frames and objects are not the script's. Any other library's loop counts as the script's.
_FRAMEWORKS = {"hvd_tf", "tensorflow", "tensorflow_core", "tensorflow_estimator", "keras"}
_FRAMEWORKS |= {"tf_keras", "horovod", "absl", "runpy", "threading"}
# Their objects write output, tell the time, draw random numbers, or hold data.
_HARMLESS = {"logging", "io", "_io", "tqdm", "tensorboard", "datetime", "random", "numpy", "pandas"}
_HARMLESS |= {"scipy", "h5py", "typing", "re", "pathlib", "google", *_FRAMEWORKS}
_INSTALLED = (sysconfig.get_paths()["stdlib"] + os.sep, "site-packages", "dist-packages")
_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
_MOST_ELEMENTS = 16  # a larger array holds data
_MOST_MEMBERS = 256  # so does a longer list or dict, of which only the length counts
_MOST_VALUES = 100_000
_TIME, _DATA = "<a time>", "<data>"


class State(NamedTuple):
    values: Dict[Key, Any]
    sources: Set[Key]  # the generators that never end, and that hold data
    unreadable: Set[Key]  # such as an iterator whose place cannot be told
    is_whole: bool


def collect(
    roots: Dict[Key, Any],
    ignored: Iterable[Any] = (),
    batches: Collection[np.ndarray] = (),
    earlier: Collection[Key] = (),
) -> State:
    """An object with several names keeps the one that it has in ``earlier``."""
    values: Dict[Key, Any] = {}
    sources: Set[Key] = set()
    unreadable: Set[Key] = set()
    skipped = {id(each): each for each in ignored}
    seen: Dict[int, Any] = {}  # it keeps the objects, so that no id is used twice
    known: Deque[Tuple[Key, Any]] = collections.deque()
    new: Deque[Tuple[Key, Any]] = collections.deque()
    for key, value in roots.items():
        (known if key in earlier else new).append((key, value))
    while (known or new) and len(values) < _MOST_VALUES:
        key, value = (known or new).popleft()
        if id(value) in skipped:
            continue
        try:
            values[key] = _summary(value, batches)
            if id(value) in seen or _is_leaf(type(value)):  # type: ignore[arg-type]
                continue
            seen[id(value)] = value
            if type(value) is types.GeneratorType and _is_source(value):
                sources.add(key)
            members = _members(value)
        except Exception:  # no object of the script's, however odd, may end its training
            members = None
        if members is None:
            unreadable.add(key)
        for name, member in members or ():
            path = (*key, str(name))
            (known if path in earlier else new).append((path, member))
    return State(values, sources, unreadable, not (known or new))


def describe(key: Key) -> str:
    return f"`{'.'.join(key[1:])}` in {key[0]}"


def is_scripts(module: Optional[str]) -> bool:
    return str(module).partition(".")[0] not in _FRAMEWORKS


def globals_of(code: types.CodeType, namespace: Dict[str, Any]) -> Dict[str, Any]:
    """Those that the code names."""
    return {name: namespace[name] for name in sorted(source.names_in(code)) if name in namespace}


def names_used_by(instance: Any) -> Set[str]:
    """The attributes and globals that its methods name, and the functions that those name."""
    names: Set[str] = set()
    seen: Set[Any] = set()
    waiting = [type(instance), *vars(instance).values()]
    while waiting:
        each = waiting.pop()
        if isinstance(each, types.MethodType):
            waiting.append(type(each.__self__))
        elif isinstance(each, functools.partial):
            waiting.append(each.func)
        elif isinstance(each, (type, types.FunctionType)) and each not in seen:
            seen.add(each)
            if is_scripts(each.__module__):
                waiting += [member for _, member in _members(each) or ()]
                if isinstance(each, types.FunctionType):
                    names |= source.names_in(each.__code__)
    return names


def _summary(value: Any, batches: Collection[np.ndarray]) -> Any:
    cls = type(value)
    if issubclass(cls, np.ndarray):
        is_small = value.size <= _MOST_ELEMENTS and value.dtype != object
        if not is_small or any(np.array_equal(value, each) for each in batches):
            return _DATA
        return _summary(value.item(), ()) if value.size == 1 else str(value.tolist())
    if issubclass(cls, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
        cls = type(value)
    if issubclass(cls, float):
        is_time = any(start <= value <= clock() for clock, start in _CLOCKS.items())
        return _TIME if is_time else float(value) if value == value else "nan"
    if issubclass(cls, int):
        return value if cls is bool else int(value)
    if issubclass(cls, (str, bytes)):
        return (
            repr(value) if len(value) < 64 else f"<text {zlib.crc32(ascii(value[:4096]).encode())}>"
        )
    if issubclass(cls, (list, tuple, dict, set, frozenset, collections.deque)):
        return f"<{len(value)} items>"
    if cls is types.GeneratorType:
        return f"<a generator at {value.gi_frame.f_lasti if value.gi_frame else 'its end'}>"
    if issubclass(cls, (type, types.FunctionType)):
        return f"<{value.__qualname__}>"
    return repr(value) if value is None or cls is complex else f"<{cls.__name__}>"


@functools.lru_cache(maxsize=4096)
def _is_leaf(cls: type) -> bool:
    plain = int, float, complex, str, bytes, bytearray, np.ndarray, type(None), types.CodeType
    return issubclass(cls, plain) or str(cls.__module__).partition(".")[0] in _HARMLESS


@functools.lru_cache(maxsize=None)
def _is_own(module: str) -> bool:
    """Whether it is a file of the script, and not of a library."""
    file = getattr(sys.modules.get(module), "__file__", None)
    is_installed = not file or any(part in file for part in _INSTALLED)
    return module == "__main__" or (is_scripts(module) and not is_installed)


def _members(value: Any) -> Optional[Members]:
    """None for an iterator whose place cannot be read."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return _public(vars(value)) if _is_own(str(vars(value).get("__name__"))) else ()
    if issubclass(cls, type):
        bases = [each for each in value.__mro__ if is_scripts(each.__module__)]
        return [
            (name, member)
            for base in reversed(bases)
            for name, member in vars(base).items()
            if type(member) is types.FunctionType
            or (_is_own(base.__module__) and not name.startswith(("__", "_abc_")))
        ]
    if cls is types.FunctionType:
        return _of_function(value)
    if cls is types.MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if cls in (staticmethod, classmethod):
        return [("function", value.__func__)]
    if cls is types.GeneratorType:
        frame = value.gi_frame
        is_ours = frame is not None and is_scripts(frame.f_globals.get("__name__"))
        if is_ours and source.loop_variables(frame.f_code, frame.f_lasti) and not _is_source(value):
            return None  # the `for` loop's iterator is on the generator's stack
        return list(frame.f_locals.items()) if is_ours else ()
    return _of_instance(value)


def _public(namespace: Any) -> List[Tuple[str, Any]]:
    return [(name, x) for name, x in list(namespace.items()) if not str(name).startswith("__")]


def _of_function(function: Any) -> Members:
    if not is_scripts(function.__module__):
        return ()
    found = _public(vars(function)) + list(enumerate(function.__defaults__ or ()))  # type: ignore[arg-type]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # it is not set yet
            continue
    if _is_own(function.__module__):
        found += globals_of(function.__code__, function.__globals__).items()
    return found


def _of_instance(value: Any) -> Optional[Members]:
    cls = type(value)
    found: List[Tuple[Any, Any]] = []
    is_container = issubclass(cls, (dict, list, tuple, set, frozenset, collections.deque))
    if is_container and len(value) <= _MOST_MEMBERS and not issubclass(cls, (set, frozenset)):
        items = list(dict.items(value) if issubclass(cls, dict) else enumerate(value))
        # Another process would give an object as a key another address.
        found += [(k if isinstance(k, (str, int)) else i, x) for i, (k, x) in enumerate(items)]
    if cls.__dictoffset__:
        found += _public(object.__getattribute__(value, "__dict__"))
    if _is_own(cls.__module__):
        found.append(("__class__", cls))
    is_iterator = any("__next__" in vars(base) for base in cls.__mro__)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    if is_container or (cls.__dictoffset__ and not (has_slots or cls is functools.partial)):
        return found
    try:  # what pickle would store is the state of a class that is written in C
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reduced = value.__reduce_ex__(2)
    except Exception:
        return None if is_iterator else found
    if isinstance(reduced, str):  # the name of a built-in function
        return found
    return [*found, *enumerate(itertools.chain(reduced[1], reduced[2:3]))]


def _is_source(generator: Any) -> bool:
    frame = generator.gi_frame
    if frame is None:
        return False
    variables = {**globals_of(frame.f_code, frame.f_globals), **frame.f_locals}.values()
    has_data = any(isinstance(x, np.ndarray) and x.size > _MOST_ELEMENTS for x in variables)
    return has_data and source.is_endless(generator.gi_code)
