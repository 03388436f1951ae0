"""Where the script's own code stands at a step: its lines, and the integers in its variables.

A restarted script may go on from a survivor's weights only if it comes to the same step. One that
reads the global step does, and its counters then have the values that they had. One that counts in
Python has gone back to its start. The comparison tells the two apart.
"""

import dis
import functools
import numbers
import os
import sys
import types
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from hvd_tf._core.restarts.handover import Obstacle

# Their frames and objects are not the script's. Any other library's loop counts as the script's.
_PACKAGES = {"hvd_tf", "tensorflow", "tensorflow_core", "tensorflow_estimator", "keras", "tf_keras"}
_PACKAGES |= {"absl", "builtins", "runpy", "threading"}
_MOST_MEMBERS = 64  # a larger dict or object holds data, and would be slow to read at each step

Counters = Dict[Tuple[str, ...], int]  # by a function, a variable, and perhaps a member of that


class Position(NamedTuple):
    lines: Optional[List[Tuple[str, int]]]
    counters: Counters
    loops: List[Tuple[str, str]]  # the variable of each `for` around the step


def current() -> Position:
    lines, loops = [], []
    counters: Counters = {}
    modules: Dict[int, Any] = {}
    frame: Any = sys._getframe(1)
    while frame:
        if _is_scripts(frame.f_globals.get("__name__")):
            code, variables = frame.f_code, frame.f_locals
            scope = _scope(code)
            lines.append((code.co_filename, frame.f_lineno))
            loops += [(scope, name) for name in _loop_variables(code, frame.f_lasti)]
            _collect(scope, variables, counters)
            modules[id(frame.f_globals)] = None if variables is frame.f_globals else frame.f_globals
        frame = frame.f_back
    for variables in filter(None, modules.values()):
        _collect(str(variables.get("__name__")), variables, counters)
    return Position(lines, counters, loops)


def expected(first: Position, lost: Position) -> Position:
    """What must be the same when the script comes to the step that ``lost`` was taken at."""
    for scope, name in lost.loops:
        if (scope, name) not in lost.counters:
            raise Obstacle(f"a `for` loop in {scope} keeps its place in Python")
    counters = {
        key: value
        for key, value in lost.counters.items()
        if key in lost.loops or first.counters.get(key) != value
    }
    return lost._replace(counters=counters)


def following(previous: Position, latest: Position) -> Position:
    """The step after these two, if each counter moves as far again. If not, they will differ."""
    counters = {k: 2 * x - previous.counters.get(k, x) for k, x in latest.counters.items()}
    return Position(None, counters, latest.loops)


def difference(wanted: Position, found: Position, step: Optional[int] = None) -> Optional[str]:
    """A variable that is not set yet cannot matter. A step may fetch ``step`` before it counts."""
    for key, value in wanted.counters.items():
        now = found.counters.get(key, value)
        if now != value and not now == step == value + 1:
            name = ".".join(key[1:])
            return f"the script counts in Python: `{name}` in {key[0]} would be {now}, not {value}"
    if wanted.lines not in (None, found.lines):
        return "the script has come to another of its steps than the one that was lost"
    return None


def _collect(scope: str, variables: Dict[str, Any], counters: Counters) -> None:
    for name, value in list(variables.items()):
        kind = _kind(type(value))  # type: ignore[arg-type]
        if kind == "integer":
            counters[scope, name] = int(value)
        elif kind:
            members = vars(value) if kind == "object" else value
            if len(members) <= (1 if kind == "list" else _MOST_MEMBERS):
                for key, member in list(enumerate(members) if kind == "list" else members.items()):
                    if _kind(type(member)) == "integer" and isinstance(key, (str, int)):  # type: ignore[arg-type]
                        counters[scope, name, str(key)] = int(member)


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> Optional[str]:
    if issubclass(cls, numbers.Integral):
        return None if cls is bool else "integer"
    if issubclass(cls, dict) or cls is list:
        return "list" if cls is list else "dict"
    if issubclass(cls, (type, types.ModuleType)) or not cls.__dictoffset__:
        return None
    return "object" if _is_scripts(cls.__module__) else None


@functools.lru_cache(maxsize=None)
def _is_scripts(module: Optional[str]) -> bool:
    return str(module).partition(".")[0] not in _PACKAGES


def _scope(code: types.CodeType) -> str:
    file = os.path.basename(code.co_filename)
    return file if code.co_name == "<module>" else f"{code.co_name} of {file}"


@functools.lru_cache(maxsize=1024)
def _loop_variables(code: types.CodeType, offset: int) -> List[str]:
    """Of the `for` loops around an instruction. One that unpacks its items has an empty name."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names = [
        store.argval if store.opname.startswith("STORE_") else ""
        for loop, store in zip(instructions, instructions[1:])
        if loop.opname == "FOR_ITER" and loop.offset < offset < loop.argval
    ]
    # From Python 3.13 on, one instruction may store a variable and load another.
    return [name[0] if isinstance(name, tuple) else name for name in names]
